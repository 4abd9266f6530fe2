"""What a compiled kernel occupies and what its code consists of, with the timing model's view.

mix         what the hot loop consists of
occupancy   how many blocks fit on a compute unit
report      puts these together, as text and as JSON
"""

from cktile_jit.report.mix import Mix
from cktile_jit.report.occupancy import Occupancy
from cktile_jit.report.report import Report

__all__ = ["Mix", "Occupancy", "Report"]
