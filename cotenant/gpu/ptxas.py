"""Assemble other people's PTX with ptxas, as a whole program. No GPU is needed.

The JIT linker will not do: it assembles for linking, and so drops ``setmaxnreg``.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

from cotenant.errors import CompileError, UnavailableError

ARCHS = (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
TIMEOUT_S = 120
"""For each MiB of PTX, or part of one: ptxas can hang."""


class Ptxas:
    """Turns PTX into a cubin and a log, with our own ptxas or the one at ``program``.

    Attributes
    ----------
    version : str
    """

    def __init__(self, program: str | None = None, *options: str) -> None:
        if not (program := program or find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")):
            raise UnavailableError("ptxas was not found; install the package nvidia-cuda-nvcc")
        self._command = [str(program), *options]
        release = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=TIMEOUT_S).stdout
        self.version = " ".join([*options, release])

    def __call__(self, ptx: str, target: object, /) -> tuple[bytes, str]:
        timeout_s = TIMEOUT_S * (1 + len(ptx) // 2**20)
        with tempfile.TemporaryDirectory(prefix="cotenant-") as name:
            folder = Path(name)
            (folder / "in.ptx").write_bytes(ptx.encode("ascii", "replace"))  # it takes nothing else, even in a comment
            command = [*self._command, f"-arch={target}", "in.ptx", "-o", "out.cubin"]
            try:
                done = subprocess.run(command, cwd=folder, capture_output=True, timeout=timeout_s)
            except subprocess.TimeoutExpired:
                raise CompileError(f"the PTX did not assemble within {timeout_s} s") from None
            log = (done.stdout + done.stderr).decode(errors="replace")
            if done.returncode:
                raise CompileError(f"the PTX does not assemble:\n{log}")
            return (folder / "out.cubin").read_bytes(), log
