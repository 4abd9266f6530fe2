"""The tile vocabulary: plain Python over the intrinsics.

view, window, lds                 where data lies
threads                           where a thread is
tensor, sweep, maths, scaling     tiles in registers; `alignment` lines two up
transfer, lds_copy, cooperative   moving them, by way of index -> coordinate -> plan -> addressing
scalars, atomics                  single elements, and updates
ordering, schedule                barriers, and hints for the scheduler
mma*, block_gemm, lds_operand     products of operands in registers, and in LDS
reduce, scan, combining           work along an axis
convert, exchange, lanes          moving elements between lanes
"""
