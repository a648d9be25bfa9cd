"""The shim loads a module's gated twin in its place, however the module comes."""

import json
import subprocess
import sys

import pytest

from cotenant.gpu.compiler import compile_ptx
from cotenant.tenants.service import CountFiles
from tests.hosts import HERE
from tests.support import ROOT, cuda_headers, nvcc

DIFFUSION = ROOT / "experiments/programs/diffusion.cu"
SPIN_BYTES = 96 * 6 * 8  # each of its launches loads or stores 8 bytes six times

# Stands in for the CUDA runtime, which the fake card cannot serve: it loads what nvcc registers, as that does.
RUNTIME = r"""
#include <cuda.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
static const char* wrapper;
extern "C" {
void** __cudaRegisterFatBinary(const char* code) { return wrapper = code, nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaInitModule() {}
void __cudaPopCallConfiguration() {}
void __cudaGetKernel() {}
void __cudaLaunchKernel() {}
int main(int unpacks, char**) {
    CUlibrary library;
    CUkernel kernel;
    unsigned long long times[64] = {}, *list = times;
    unsigned duration = 50'000;
    void* values[] = {&list, &duration};
    const char* fatbin = *(const char**)(wrapper + 8);
    const size_t size = 16 + *(const size_t*)(fatbin + 8);
    cuLibraryLoadData(&library, unpacks > 1 ? memcpy(malloc(size), fatbin, size) : wrapper, 0, 0, 0, 0, 0, 0);
    cuLibraryGetKernel(&kernel, library, "spin");
    for (int n = 0; n < 8; ++n) cuLaunchKernel(CUfunction(kernel), 1, 1, 1, 1, 1, 1, 0, nullptr, values, nullptr);
    cuStreamSynchronize(nullptr);
    return times[0] != 16;
}
#ifdef DEFINES
int DEFINES() { return 0; }
#endif
}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swap")

    def build(name, options):
        if not (folder / name).exists():
            nvcc(*options.split(), f"-I{ROOT}", HERE / "kernels.cu", output=folder / name)
        return folder / name

    return build


def cover(host):
    (kind,) = (kind for kind, times in host.service.coverage.times_ns.items() if "spin" in times)
    return kind, host.service.coverage.refused.get("spin")


def test_every_way_of_loading_gives_gated_kernels(host, built):
    ptx = host.folder / "kernels.ptx"
    ptx.write_text(compile_ptx(HERE / "kernels.cu", host.arch))
    host.start("loads", ptx, built(f"{host.arch}.fatbin", f"-fatbin -arch=sm_{host.arch} -Xfatbin=-compress-all"))
    (gated,) = host.finish()
    assert len(gated) == 12
    assert [way for way, is_gated in gated.items() if not is_gated] == ["ptx with a register limit"]
    times = host.service.coverage.times_ns
    assert (set(times["in_kernel"]), set(times["at_launch"]) - {"memset"}) == ({"spin"}, {"step"})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-arch=sm_75", ("in_kernel", None)),
        ("-gencode=arch=compute_90,code=sm_90", ("at_launch", None)),
        (
            "-gencode=arch=compute_80,code=compute_80 -gencode=arch=compute_90,code=sm_90",
            ("at_launch", "its PTX is for sm_80, and may hold other code than its cubin for sm_90"),
        ),
    ],
)
def test_only_the_ptx_of_what_would_have_run_is_used(fake_host, built, options, expected):
    fake_host.cubin = built(f"{abs(hash(options))}.fatbin", f"-fatbin {options}")
    fake_host.start("spins", 50)
    fake_host.finish()
    assert cover(fake_host) == expected


@pytest.mark.parametrize(
    ("name", "flags", "arguments", "expected"),
    [
        ("program", [], [], "in_kernel"),
        ("separate", [], [], "in_kernel"),
        ("program", [], ["unpack"], "in_kernel"),
        ("libcublasLt.so.13", [], [], "at_launch"),
        ("libcublasLt.so.13", [], ["unpack"], "at_launch"),
        ("program", ["-DDEFINES=cublasCreate_v2"], [], "at_launch"),
    ],
)
def test_what_a_runtime_registers_is_gated_unless_it_is_nvidias(
    fake_host, lazy_driver, built, name, flags, arguments, expected
):
    objects = [built("whole.o", "-c -arch=sm_90")]
    if name == "separate":
        objects = [built("part.o", "-dc -arch=sm_90"), fake_host.folder / "link.o"]
        nvcc("-dlink", "-arch=sm_90", objects[0], output=objects[1])
    program = fake_host.folder / name
    command = [
        "g++",
        *flags,
        f"-I{cuda_headers()}",
        *objects,
        "-Wl,--no-as-needed",
        lazy_driver / "libcuda.so.1",
        "-xc++",
        "-",
        "-o",
        program,
    ]
    subprocess.run(command, input=RUNTIME, text=True, check=True)
    fake_host.popen([program, *arguments])
    fake_host.finish()
    assert cover(fake_host) == (expected, None)


def test_a_counting_run_tells_the_bytes_of_each_block(host, tmp_path):
    host.cubin.write_text(compile_ptx(HERE / "kernels.cu", host.arch))
    host.start("spins", 50, count_files=CountFiles(write=tmp_path / "counts.json"))
    host.finish()
    (blocks,) = host.service.counts.values()
    assert sum(each.size_bytes for each in blocks.values()) == SPIN_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["-rdc=true"], ["-cudart=shared", "-arch=sm_75"]], ids=str)
def test_an_nvcc_program_is_gated_and_keeps_its_variables(real_host, options):
    program = real_host.folder / "diffusion"
    nvcc(f"-arch=sm_{real_host.arch}", *options, DIFFUSION, output=program)
    alone = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    shared = real_host.popen([program]).stdout.readline()
    real_host.finish()
    assert shared.split()[-1] == alone.split()[-1] != "0"
    assert real_host.service.coverage.to_json()["in_kernel"] > 0.99


@pytest.mark.gpu
def test_cupys_kernels_are_gated(real_host):
    pytest.importorskip("cupy")
    script = "import cupy; x = cupy.arange(1 << 24); print([int((x * n)[-1]) for n in range(20)][-1])"
    real_host.popen([sys.executable, "-c", script])
    assert real_host.finish() == [19 * (2**24 - 1)]
    assert "cupy_multiply" in json.dumps(real_host.service.coverage.times_ns["in_kernel"])
