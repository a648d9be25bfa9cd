"""The command line of an experiment that has parts."""

import argparse
from collections.abc import Collection
from pathlib import Path


def read_arguments(description: str | None, parts: Collection[str]) -> tuple[Path, list[str]]:
    """Return the file for the results, and the parts to run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    return arguments.out, arguments.parts or list(parts)
