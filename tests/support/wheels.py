"""Installs mocks of torch and CuPy, each with a copy of HIP inside it."""

import shutil
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

from cktile_jit.runtime import arrays
from tests.support.stand_in_library import build_alias

COPIES = {"torch": "libamdhip64.so", "cupy": "libamdhip64.so.7"}
#: Values of the fixture `place`.
ON_CARD = pytest.param("card", marks=pytest.mark.gpu)
ON_STAND_IN = pytest.param("stand-in", marks=pytest.mark.numba_hip)


def install(name, site):
    """On a stand-in of its own. Nothing is imported, and nothing named like HIP is loaded."""
    from tests.support.stand_in import StandIn

    copy = _unpack(name, site)
    runtime = StandIn(copy.parent, hidden=True)
    runtime.plug_in()
    build_alias(runtime.library, copy)
    sys.path.insert(0, str(site))
    return runtime


@contextmanager
def imported(name, site, runtime):
    """The mock, for a while, on this process's own stand-in."""
    _unpack(name, site).symlink_to(runtime.library._name)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        for module in (name, f"{name}.cuda"):
            patch.setitem(sys.modules, module, None)
            del sys.modules[module]
        yield import_module(name)
    arrays._torch_dtype.cache_clear()


def _unpack(name, site):
    """Gives the place for its copy of HIP."""
    package = Path(site, name)
    (package / "lib").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name(f"mock_{name}.py"), package / "__init__.py")
    return package / "lib" / COPIES[name]
