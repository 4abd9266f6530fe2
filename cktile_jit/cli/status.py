"""Exit statuses. A script that calls `sys.exit` keeps its own."""

OK = 0
#: The script raised an exception, or a check found a fault or a hazard.
FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130
