"""A card's side of Kubernetes: an MPS daemon for every user, and the folders of the pods that were given its memory."""

import re
import threading
from pathlib import Path

from cotenant.base.errors import UnavailableError
from cotenant.gpu.memory import GIB
from cotenant.gpu.mps import Mps
from cotenant.host.node import files
from cotenant.host.node.pod import Allocation
from cotenant.sizer.policy import SharingConfig
from cotenant.tenants import preload

_NAME = re.compile(r"[0-9]+-([0-9]+)")


class Allocations:
    """Serves a card's pods from ``root`` until `close`, those that an earlier process allocated included.

    The kubelet never says that it has released an allocation. So one is named by its first GiB and its size, which no
    two pods have at once, and the next pod with that name gets the same folder.
    """

    def __init__(self, root: Path, gpu_uuid: str) -> None:
        self._root, self._uuid, self._lock = root, gpu_uuid, threading.Lock()
        self._config: SharingConfig | None = None
        self._by_name: dict[str, Allocation] = {}
        self._folder = folder = root / gpu_uuid
        self.mps = Mps.for_pods(gpu_uuid, folder / "mps")
        for found in filter(None, (_NAME.fullmatch(each.name) for each in folder.glob("pods/*"))):
            self._open(found[0], int(found[1]))

    def _open(self, name: str, gib: int) -> Allocation:
        if name not in self._by_name:
            folder = files.public_folder(self._folder / "pods" / name)
            self._by_name[name] = Allocation(folder, self._uuid, gib * GIB, self.mps)
        return self._by_name[name]

    def _write_variables(self, allocation: Allocation, config: SharingConfig) -> None:
        variables = preload.sharing_variables(config) | preload.client_variables(allocation.memory_bytes)
        files.write_variables(allocation.folder, variables | {"CUDA_VISIBLE_DEVICES": self._uuid})

    def follow(self, config: SharingConfig) -> None:
        """Give processes that start from now on the settings of the present host."""
        with self._lock:
            for allocation in self._by_name.values() if config != self._config else ():
                self._write_variables(allocation, config)
            self._config = config

    def allocate(self, first: int, gib: int) -> list[files.Mount]:
        """Prepare for a new container, and return its mounts."""
        with self._lock:
            if not self._config:
                raise UnavailableError(f"the host of {self._uuid} has not started yet")
            self._write_variables(self._open(name := f"{first}-{gib}", gib), self._config)
            files.empty_folder(files.public_folder(self._folder / "tuning" / name, 0o1777))
        return files.mounts(self._root, self._uuid, name)

    def close(self) -> None:
        with self._lock:
            for allocation in self._by_name.values():
                allocation.close()
        self.mps.close()
