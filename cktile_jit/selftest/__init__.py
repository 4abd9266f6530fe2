"""`cktile selftest`: compares a card with the simulator, and asks it what no source settles."""

from cktile_jit.selftest.command import main

__all__ = ["main"]
