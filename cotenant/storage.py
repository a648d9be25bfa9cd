"""Where caches live, and how files are written."""

import os
import tempfile
from pathlib import Path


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
