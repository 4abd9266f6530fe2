"""A function's source, and the same function compiled again so that staging can see it run.

source      finds the definition, and checks that it is the code that Python has
watch       shows calls, comparisons and dropped results to staging: for any helper
rewrite     turns control flow into calls too: for kernels and `@tile_function`s
patterns    takes `match` apart
recompile   puts these together
nodes       makes syntax trees, and reads their scopes
"""
