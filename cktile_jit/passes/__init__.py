"""Work on a module's finished control-flow graph.

graph         edges and dominators
cooperation   keeps matrix and cross-lane instructions under the mask that the source gives them
"""
