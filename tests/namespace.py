"""A network namespace of the test's own, with a veth pair. Processes started in the block are in it."""

import ctypes
import fcntl
import os
import socket
import struct
from contextlib import contextmanager
from pathlib import Path

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def _add_veth():
    """RTM_NEWLINK with only a kind, so that the kernel names the pair veth0 and veth1."""
    body = bytes(16) + struct.pack("HHHH8s", 16, 18, 9, 1, b"veth")
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        netlink.send(struct.pack("IHHII", 16 + len(body), 16, 0x605, 1, 0) + body)
        if error := -struct.unpack_from("i", netlink.recv(4096), 16)[0]:
            raise OSError(error, os.strerror(error))


def configure(name, *, mtu=9000, is_up=True):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, 0x8922, struct.pack("16si20x", name.encode(), mtu))
        fcntl.ioctl(control, 0x8914, struct.pack("16sh22x", name.encode(), is_up))


@contextmanager
def veth_pair():
    """Yield the two ends' names. Raises `OSError` where namespaces or veth are not to be had."""
    with Path("/proc/thread-self/ns/net").open() as home:
        if libc.unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            if (ipv6 := Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")).exists() and os.access(ipv6, os.W_OK):
                ipv6.write_text("1")  # or the link would carry its chatter
            _add_veth()
            for name in ("veth0", "veth1"):
                configure(name)
            yield "veth0", "veth1"
        finally:
            if libc.setns(home.fileno(), CLONE_NEWNET):
                raise RuntimeError("could not leave the test's network namespace")
