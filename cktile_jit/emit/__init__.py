"""Emission: values that stand in for numbers while a kernel's body runs, and that write its code.

values, registers, operators    run-time numbers and vectors, and arithmetic on them
promotion, folding, unwrapped   the types and bits that arithmetic gives
facts, uniformity, paths        what is known of a value, and on the way to a block
trace, lowering                 the LLVM function under construction
entry, arguments                what makes it a kernel, and what its body receives
control, carried, rehearsal     where in it the code goes, and what crosses branches and loops
effects                         what the code does to memory
debugging, simulator_calls      `print`, `assert` and `raise`
"""
