"""A saved kernel's two files, which change together and never take the place of anything else."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[None]:
    """One writer or many readers, among processes and threads. It leaves no file behind.

    Some file systems have no locks. Ranks that save the same kernel need none.
    """
    with ExitStack() as stack:
        with suppress(OSError, ImportError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may share it.
        yield


def replace_all(contents: Mapping[Path, bytes]) -> None:
    """Each file appears whole, in this order, and none until all are written."""
    with ExitStack() as stack:
        moves = []
        for path, data in contents.items():
            final = path.resolve()
            draft = final.with_name(f".{secrets.token_hex(8)}.unfinished")
            stack.callback(draft.unlink, missing_ok=True)
            draft.write_bytes(data)
            moves.append((draft, final))
        for draft, final in moves:
            draft.replace(final)


def contents_if_any(path: Path, most: int) -> bytes:
    """The start of a file, and nothing if there is none."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(most)
    return b""
