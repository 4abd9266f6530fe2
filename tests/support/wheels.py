"""Installs mocks of torch and CuPy, each with a copy of HIP of its own: a hidden stand-in."""

import shutil
import sys
from pathlib import Path

from tests.support.stand_in import StandIn
from tests.support.stand_in_library import build_alias

COPIES = {"torch": "libamdhip64.so", "cupy": "libamdhip64.so.7"}


def install(name, site):
    """Gives the stand-in. Nothing is imported, and nothing named like HIP is loaded."""
    package = Path(site, name)
    package.mkdir()
    shutil.copy(Path(__file__).with_name(f"mock_{name}.py"), package / "__init__.py")
    runtime = StandIn(package, hidden=True)
    runtime.plug_in()
    build_alias(runtime.library, package / "lib" / COPIES[name])
    sys.path.insert(0, str(site))
    return runtime
