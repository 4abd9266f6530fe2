"""What a compiled kernel occupies and what its code consists of, with the timing model's view.

mix         what the hot loop consists of
report      puts that together with the rest, as text and as JSON
"""

from cktile_jit.report.mix import Mix
from cktile_jit.report.report import Report
from cktile_jit.timing.occupancy import Occupancy

__all__ = ["Mix", "Occupancy", "Report"]
