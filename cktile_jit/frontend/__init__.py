"""The front end: Python's syntax and state.

functions, rewrite          source -> the same function, with its control flow as calls
branches, loops, labels     those calls: fold, or emit blocks
snapshots, shapes, joins    Python's state -> phis
"""
