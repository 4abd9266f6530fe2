"""Python's objects, as far as a kernel can depend on them or change them.

Staging asks in order to undo one arm of an `if`, and a launch to learn whether its code is stale.

origins     whose code a thing is
mentions    the names that a function's code has in it
sorts       the one classifier: what an object holds, and whether that can change
reach       all that some code can get to
"""
