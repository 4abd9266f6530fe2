"""Emission: values that stand in for numbers while a kernel's body runs, and that write its code.

values, registers, operators    run-time numbers and vectors, and arithmetic on them
promotion, facts, uniformity    their types, and what is known of them
trace, lowering, entry          the LLVM function under construction
control, effects, rehearsal     where in it the code goes, and what it does to memory
"""
