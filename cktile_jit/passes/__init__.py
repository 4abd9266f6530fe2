"""Work on a kernel's finished control-flow graph. `compile.py` lists these in order.

waivers       drops the simulator's checks of values that a `where` may leave unchosen
fences        orders a wave's own accesses to memory
masks         names the lanes that such a fence waits for, on NVIDIA's GPUs
scalar_loads  makes a load scalar where the wave agrees on it and nothing can have written there
waits         counts the copies to LDS that each wait may leave in flight
products      counts the asynchronous products that each wait may leave running
barriers      promises NVIDIA's GPUs that the block meets at each barrier as one, where it does
cooperation   keeps matrix and cross-lane instructions under the mask that the source gives them
pressure      notes a kernel that is certain to spill, so that LLVM does not try too hard

They share `graph`, and `marks`, which carries a state along it from each effect to the next.
"""
