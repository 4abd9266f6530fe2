"""Users' Numba functions in a tile kernel. All but the first file load when a kernel calls one.

recognition  which functions those are
calls        types a call, lowers it into the kernel's module, and refuses what a GPU lacks
target       the project's own Numba target
maths        `math` and operators for that target
"""
