"""``assembler.py ARCH``: turn the PTX on standard input into a cubin on standard output."""

import sys

from cuda.bindings import nvjitlink


def main(arch: str) -> None:
    ptx = sys.stdin.buffer.read() + b"\0"
    linker = nvjitlink.create(1, [f"-arch=sm_{arch}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "input.ptx")
        nvjitlink.complete(linker)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        sys.exit(log.decode(errors="replace").strip("\0") or str(error))
    cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, cubin)
    sys.stdout.buffer.write(cubin)


if __name__ == "__main__":
    main(sys.argv[1])
