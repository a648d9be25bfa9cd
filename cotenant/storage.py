"""Where caches live, and how files are written."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from cotenant.errors import CotenantError, InputError


def cache_dir(name: str) -> Path:
    """Return the folder ``name`` in this user's cache, creating it private."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(os.environ.get("COTENANT_CACHE_DIR") or Path(base) / "cotenant")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / name).mkdir(mode=0o700, exist_ok=True)
    return root / name


def write_whole(path: Path, content: bytes) -> None:
    """Replace ``path`` in one step, so that a reader never sees half a file."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder) / path.name
        partial.write_bytes(content)
        partial.replace(path)


@contextmanager
def open_output(path: Path, inputs: Iterable[Path]) -> Iterator[BinaryIO]:
    """Write a user's file. It replaces an old one only if the block succeeds, and never one of ``inputs``."""
    with ExitStack() as stack:
        try:
            if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
                raise InputError(f"{path}: this is also an input, which the output would overwrite")
            target = partial = path
            if path.is_file() or not path.exists():  # and not a pipe or a device
                target = path.resolve()
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-"))
                partial = Path(folder) / target.name
            stream = partial.open("wb")
        except OSError as error:
            raise InputError(f"{path}: cannot write here: {error.strerror}") from None
        try:
            with stream:
                yield stream
            if partial != target:
                partial.replace(target)
        except OSError as error:
            raise CotenantError(f"{error.filename or path}: {error.strerror or error}") from None
