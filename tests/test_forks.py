"""A child that is forked while another thread compiles can compile too."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

SCRIPT = """
import os, signal, threading, time
import numpy as np
import cktile_jit as ck

ck.forks.USERS_CODE_SECONDS = 0.2
started, forked = threading.Event(), threading.Event()

def compile_and_run(value, pause=lambda: None):
    @ck.tile_kernel
    def store(out):
        pause()
        ck.store_scalar(out, 0, value)

    out = np.zeros(1, np.int32)
    assert store.compile(out, target="gfx942").asm
    with ck.simulate("gfx942"):
        store[1](out)
    assert out[0] == value

def child_works():
    if not (child := os.fork()):
        signal.alarm(60)
        compile_and_run(-1)
        os._exit(0)
    forked.set()
    return os.waitpid(child, 0)[1] == 0
"""
#: The first fork comes in the middle of the imports, and the others at any stage.
BUSY = """
def keep_compiling():
    started.set()
    for value in range(10**6):
        compile_and_run(value)

threading.Thread(target=keep_compiling, daemon=True).start()
started.wait()
for attempt in range(4):
    time.sleep(0.05)
    assert child_works()
os._exit(0)
"""
WAITING = """
pause = lambda: (started.set(), forked.wait())
thread = threading.Thread(target=compile_and_run, args=(1, pause))
thread.start()
started.wait()
assert child_works()
thread.join()
"""


@pytest.mark.parametrize("ending", [BUSY, WAITING], ids=["busy", "staging waits for the fork"])
def test_a_child_can_compile(tmp_path, ending):
    (tmp_path / "forking.py").write_text(SCRIPT + ending)
    environment = {**os.environ, "CKTILE_CACHE_MB": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "forking.py"]
    subprocess.run(command, env=environment, check=True, timeout=300)
