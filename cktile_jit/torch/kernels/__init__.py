"""The kernels that only the drop-ins need, each with the function that launches it."""
