"""The kernels that only torch's users need, each with the function that launches it."""
