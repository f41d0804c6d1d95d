"""Atomic file writes that never overwrite an input."""

import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]

_PREFIX = ".draft-"
_ID_LENGTH = 32


def check_output_path(path: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise ValueError if `path` is a directory or, under any name, one of `inputs`."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path}: is a directory; give the name of a file to write")
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise ValueError(f"{path}: is also an input and would be lost; choose another output")


@contextmanager
def write_atomically(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block ends without an error.

    The temporary path has the suffix of `path`, for writers that choose a format by it. Temporary
    files that killed processes left in the same directory are removed.
    """
    check_output_path(path, inputs)
    path = Path(path).resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: is not a regular file; give the name of a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_files(path.parent)
    with _create_lock_file(path.parent) as lock_path:
        temporary_path = lock_path.with_name(f"{lock_path.name}-output{path.suffix}")
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def _create_lock_file(directory: Path) -> Iterator[Path]:
    """Yield a new file, whose lock marks the files that begin with its name as in use."""
    while True:
        lock_path = directory / f"{_PREFIX}{uuid.uuid4().hex}"
        try:
            with lock_path.open("xb") as file:
                with suppress(OSError):  # where locks are not supported, nothing is removed either
                    _lock_file(file, blocking=True)
                if lock_path.exists():  # another process may remove it before it is locked
                    yield lock_path
                    return
        finally:
            with suppress(OSError):
                lock_path.unlink()


def _remove_abandoned_files(directory: Path) -> None:
    """The operating system releases a process's locks when the process ends."""
    for path in directory.glob(f"{_PREFIX}{'[0-9a-f]' * _ID_LENGTH}*"):
        lock_path = path.with_name(path.name[: len(_PREFIX) + _ID_LENGTH])
        with suppress(OSError):
            with lock_path.open("ab") as file:
                _lock_file(file, blocking=False)
                with suppress(OSError):  # Windows cannot remove the lock file while it is open
                    path.unlink()
            lock_path.unlink()


def _lock_file(file: IO[bytes], blocking: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if blocking else msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
