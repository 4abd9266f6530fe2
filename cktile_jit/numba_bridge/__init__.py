"""Users' Numba functions in a tile kernel. This is loaded when a kernel first calls one.

calls     types a call, lowers it into the kernel's module, and refuses what a GPU lacks
target    the project's own Numba target
maths     `math` and operators for that target
"""
