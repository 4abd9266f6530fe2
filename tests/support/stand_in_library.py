"""Builds a shared library whose functions call the methods of a Python object."""

import ctypes
import subprocess
import traceback

TYPES = {
    "b": ("unsigned char", ctypes.c_ubyte),
    "i": ("int", ctypes.c_int),
    "u": ("unsigned", ctypes.c_uint),
    "z": ("size_t", ctypes.c_size_t),
    "p": ("size_t", ctypes.c_size_t),
}
UNKNOWN_ERROR = 999

# Per-thread state, and all that a launch calls, is in C so that launches can be timed.
PRELUDE = """
#include <stddef.h>
static __thread int current, last_error;
int ignore_launches;
static int noted(int status) { return status ? last_error = status : 0; }
int current_device(void) { return current; }
int hipGetDevice(int *device) { *device = current; return 0; }
int hipSetDevice(int to) { return to < 0 || to > 1 ? noted(101) : (current = to, 0); }
int hipGetLastError(void) { int status = last_error; last_error = 0; return status; }
const char *hipGetErrorString(int status) { return "as the stand-in says"; }
"""


def exported(parameters, *aliases):
    """Export a method under its name and `aliases`. `parameters` has a key of `TYPES` for each."""

    def mark(method):
        method.exported = parameters, (method.__name__, *aliases)
        return method

    return mark


def build_library(runtime, path, failure):
    """The library, loaded. A call returns 0, or the argument of the `failure` it raises."""
    methods = [
        getattr(runtime, n) for n, m in vars(type(runtime)).items() if hasattr(m, "exported")
    ]
    source = PRELUDE
    for method in methods:
        parameters, names = method.exported
        declared = ", ".join(f"{TYPES[kind][0]} a{i}" for i, kind in enumerate(parameters))
        passed = ", ".join(f"a{i}" for i in range(len(parameters)))
        skip = "ignore_launches ? 0 : " if "Launch" in names[0] else ""
        source += f"int (*to_{names[0]})({declared});\n"
        for name in names:
            source += f"int {name}({declared}) {{ return {skip}noted(to_{names[0]}({passed})); }}\n"
    compile_c = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-xc", "-", "-o", path]
    subprocess.run(compile_c, input=source, text=True, check=True)

    library = ctypes.CDLL(str(path))
    library.callbacks = []
    for method in methods:
        parameters, names = method.exported
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *(TYPES[kind][1] for kind in parameters))
        library.callbacks.append(prototype(_as_status(runtime, method, failure)))
        slot = ctypes.c_void_p.in_dll(library, f"to_{names[0]}")
        slot.value = ctypes.cast(library.callbacks[-1], ctypes.c_void_p).value
    return library


def build_alias(library, path):
    """A library that has the functions of another, and is not loaded yet."""
    link = ["cc", "-shared", "-Wl,--no-as-needed", library._name, "-xc", "-", "-o", path]
    subprocess.run(link, input="", text=True, check=True)


def _as_status(runtime, method, failure):
    def call(*args):
        with runtime.lock:
            runtime.calls.append(method.__name__)
            try:
                method(*args)
            except failure as error:
                return error.args[0]
            except Exception:
                traceback.print_exc()
                return UNKNOWN_ERROR
            return 0

    return call
