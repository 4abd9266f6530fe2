"""The front end: what a rewritten function calls as it runs, and Python's state.

body                           runs a kernel's body, and words what goes wrong in it
functions, hooks               a `@tile_function`, and the hooks that its code is given
branches, cases, loops, labels control flow: it folds, or emits blocks
attempts, lessons              what a run-time loop carries
snapshots, shapes, joins       Python's state -> phis
calls, builtins, ranges        what may be called, and with run-time values
unknowns, dropped, methods     what Python would get wrong in silence
"""
