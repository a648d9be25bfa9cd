"""The kernel that a co-tenant's timeline launches between two pieces of its work."""

from pathlib import Path

from cotenant.gpu.compiler import compile_cubin

SOURCE = Path(__file__).with_name("marker.cu")


def compile_marker(arch: int) -> bytes:
    return compile_cubin(SOURCE, arch)
