"""Find or start MPS. Without it two processes take turns on the GPU, whatever their partitions."""

import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from cotenant.base.errors import UnavailableError

CONTROL = "nvidia-cuda-mps-control"
_DEFAULT_PIPES = "/tmp/nvidia-mps"
_MAX_FOLDER_BYTES = 107 - len("/control_privileged")  # by the longest name of a socket
_TIMEOUT_S = 30
_PAUSES_S = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5)


class Mps:
    """An MPS daemon: the one at ``pipes``, or else the running one, or else a private one that `close` ends.

    ``environment`` is the whole environment for a client of the GPU ``gpu_uuid``.
    """

    def __init__(self, gpu_uuid: str, pipes: str | None = None) -> None:
        program = shutil.which(CONTROL)
        if program is None:
            raise UnavailableError(f"{CONTROL} is not on PATH; it comes with the NVIDIA driver's compute utilities")
        self._program = program
        self._folder: Path | None = None  # of the pipes and logs, if the daemon is ours
        self._options: list[str] = []
        # MPS renumbers the cards, so only the UUID means the same to the daemon and its clients.
        self.environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu_uuid}
        # Without more connections, streams of different partitions share a hardware queue and wait for each other.
        self.environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        self.environment.pop("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", None)  # it would shrink every partition
        if pipes:
            self.environment["CUDA_MPS_PIPE_DIRECTORY"] = pipes
        elif not self.is_alive():
            self._folder = Path(tempfile.mkdtemp(prefix="cotenant-mps-"))
            for name in ("PIPE", "LOG"):
                self.environment[f"CUDA_MPS_{name}_DIRECTORY"] = str(self._folder)
            try:
                self._start(self._folder)
            except UnavailableError:
                self.close()
                raise

    @classmethod
    def for_pods(cls, gpu_uuid: str, folder: Path) -> Self:
        """Start a daemon that serves every user, or take over the one that has its pipes and logs in ``folder``."""
        mps = cls(gpu_uuid, str(folder))
        mps._folder, mps._options = folder, ["-multiuser-server"]
        mps.environment["CUDA_MPS_LOG_DIRECTORY"] = str(folder)
        mps.revive()
        return mps

    @property
    def pipes(self) -> str:
        return self.environment.get("CUDA_MPS_PIPE_DIRECTORY", _DEFAULT_PIPES)

    def is_alive(self) -> bool:
        """Return whether the daemon answers. Without one a client still runs, but takes turns with the radio."""
        return os.access(Path(self.pipes, "control"), os.W_OK) and self._command("get_server_list") is not None

    def revive(self) -> None:
        """Restart our own daemon if it has died. Raises `UnavailableError` if any other has."""
        if self.is_alive():
            return
        if not self._folder:
            raise UnavailableError(f"the MPS daemon at {self.pipes} does not answer")
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._start(self._folder)

    def _control(self, *arguments: str, **streams: Any) -> subprocess.CompletedProcess[str]:
        command = [self._program, *arguments]
        return subprocess.run(command, env=self.environment, timeout=_TIMEOUT_S, process_group=0, check=True, **streams)

    def _start(self, folder: Path) -> None:
        log = folder / "start.log"  # a file, not a pipe: the daemon keeps its output open
        try:
            with log.open("w") as output:
                self._control("-d", *self._options, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        except (OSError, subprocess.SubprocessError) as error:
            is_too_long = len(bytes(folder)) > _MAX_FOLDER_BYTES  # of which the daemon says nothing
            likely = f"the path {folder} is over {_MAX_FOLDER_BYTES} bytes long" if is_too_long else error
            cause = log.read_text(errors="replace").strip() or likely
            raise UnavailableError(f"the MPS daemon did not start: {cause}") from None

    def _command(self, line: str) -> str | None:
        """Return the daemon's answer, or None if it gives none.

        A daemon that is busy with other callers turns some away, so it is asked again while its socket exists.
        """
        for pause_s in (*_PAUSES_S, None):
            try:
                return self._control(input=f"{line}\n", capture_output=True, text=True).stdout
            except subprocess.CalledProcessError:
                if pause_s is None or not Path(self.pipes, "control").exists():
                    break
                time.sleep(pause_s * random.uniform(0.5, 1.5))  # so that callers do not come back together
            except (OSError, subprocess.TimeoutExpired):
                break
        return None

    def terminate_client(self, pid: int, *, is_client: bool = False) -> bool:
        """End a process's work on the GPU, and return whether it is now safe to kill.

        A daemon outside the process's container knows it by another process ID. So a process that is not listed is safe
        only if there is no client at all, or if it may have no context (not ``is_client``) and the IDs are ours.
        """
        if (servers := self._command("get_server_list")) is None:
            return False
        clients = {server: self._command(f"get_client_list {server}") for server in servers.split()}
        own = [server for server, listed in clients.items() if str(pid) in (listed or "").split()]
        if not own:
            others = [each for listed in clients.values() for each in (listed or "").split()]
            are_ours = any(Path("/proc", each).exists() for each in others)
            return None not in clients.values() and (not others or (are_ours and not is_client))
        answers = [self._command(f"terminate_client {server} {pid}") for server in own]
        return all((answer or "").strip() == "0" for answer in answers)

    def close(self) -> None:
        if self._folder:
            self._command("quit")
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
