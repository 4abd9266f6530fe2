"""Timing on a GPU, and the search for a kernel's best JIT-time values.

kernel      the decorator, and the kernel that looks up or searches before each launch
options     what the decorator is told
search      one search, and its entry on disk: `building` compiles, `trying` scores
bench       `do_bench`
"""

from cktile_jit.tuning.bench import Timing, do_bench
from cktile_jit.tuning.kernel import TunedKernel, autotune
from cktile_jit.tuning.results import Trial, Tuning

__all__ = ["Timing", "Trial", "TunedKernel", "Tuning", "autotune", "do_bench"]
