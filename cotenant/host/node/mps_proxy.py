"""The proxy through which a pod reaches MPS.

On its control socket, the daemon also tells any caller the other clients' programs, and takes commands. So a pod has
this socket in its place, which passes on only the driver's request to become a client. The daemon answers that with a
connection to its server, and all else goes over that one.

NVIDIA does not document the exchange. Drivers 575, 580 and 590 make the same request, and any other is refused.
"""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

SOCKET = "control"

_REQUEST = (b"OUTBCRED\0", (2).to_bytes(4, "little"))  # the caller's credentials, and that it is a new client
_MAX_BYTES, _STATUS_BYTES = 64, 4
_TIMEOUT_S = 60  # the daemon may have to start its server first


def _pass_on(daemon: socket.socket, pod: socket.socket) -> None:
    message, files, *_ = socket.recv_fds(daemon, _MAX_BYTES, 1)
    try:
        socket.send_fds(pod, [message], files)
    finally:
        for file in files:
            os.close(file)


def connect_client(pipes: str, pod: socket.socket) -> None:
    """Serve one connection of a pod, from the daemon at ``pipes``."""
    with pod, suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
        pod.settimeout(_TIMEOUT_S)
        daemon.settimeout(_TIMEOUT_S)
        daemon.connect(str(Path(pipes, SOCKET)))
        credentials = struct.pack("iII", os.getpid(), os.getuid(), os.getgid())  # the server learns the pod's itself
        _pass_on(daemon, pod)  # its greeting
        for expected in _REQUEST:
            if pod.recv(_MAX_BYTES) != expected:
                return
            daemon.sendmsg([expected], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, credentials)])
        _pass_on(daemon, pod)  # the connection to its server
        if status := pod.recv(_STATUS_BYTES):
            daemon.send(status)
