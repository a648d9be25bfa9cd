import os
import uuid

import pytest
from hypothesis import settings

from cotenant.base.errors import UnavailableError
from cotenant.gpu.device import Gpu
from cotenant.gpu.driver import find_gpu
from tests import cache
from tests.support import DATA, ROOT, Cli, cuda_headers

pytest_plugins = ["tests.hosts"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


# A test with one of these starts processes or compilers, and so is left out of `make quick`.
_SLOW_FIXTURES = {"cli", "cli_without_gpu", "fake_driver", "lazy_driver", "host", "card"}


def pytest_xdist_auto_num_workers():
    """Most slow tests wait for a slot clock, so a core serves two."""
    return min(2 * len(os.sched_getaffinity(0)), 12)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            find_gpu()
        except UnavailableError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COTENANT_CACHE_DIR", str(cache.product_cache(tmp_path_factory.mktemp("cache"))))
        yield


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip(f"the reference data is not at {DATA}; set COTENANT_TEST_DATA")
    return DATA


@pytest.fixture
def gpu():
    with Gpu() as device:
        yield device


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def cli_without_gpu(tmp_path):
    return Cli(tmp_path, CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fake_driver")
    flags = "-std=c++17 -O1 -U_FORTIFY_SOURCE -fno-strict-aliasing -shared -fPIC -pthread -Wl,-soname,libcuda.so.1"
    source = ROOT / "tests/fake_driver/driver.cpp"
    cache.build("g++", *flags.split(), f"-I{ROOT}", source, "-ldl", output=folder / "libcuda.so.1")
    cache.build("cc", "-O1", "-shared", "-fPIC", source.with_name("nap.c"), "-ldl", output=folder / "nap.so")
    for name in ("libnvidia-ml.so.1", "libcufft.so.12"):
        (folder / name).symlink_to("libcuda.so.1")
    return folder


@pytest.fixture(scope="session")
def lazy_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lazy_driver")
    flags = "-std=c++17 -shared -fPIC -pthread -Wl,-soname,libcuda.so.1,-Bsymbolic"
    files = (f"-I{ROOT}", f"-I{cuda_headers()}", ROOT / "tests/fake_driver/lazy.cpp")
    cache.build("g++", *flags.split(), *files, "-ldl", output=folder / "libcuda.so.1")
    return folder


@pytest.fixture(scope="session")
def kernel_module(tmp_path_factory):
    source, output = ROOT / "tests/fake_driver/kernel_module.c", tmp_path_factory.mktemp("kernel") / "kernel_module.so"
    return cache.build("cc", "-shared", "-fPIC", "-pthread", source, output=output)


@pytest.fixture
def fake_cli(tmp_path, fake_driver):
    """The command line on a fake card of its own, with no profile and no MPS daemon."""
    return Cli(
        tmp_path,
        LD_PRELOAD=str(fake_driver / "nap.so"),
        FAKE_CUDA_UUID=uuid.uuid4().hex[:15],
        LD_LIBRARY_PATH=str(fake_driver),
        PATH=f"{ROOT / 'tests/fake_driver'}:{os.environ['PATH']}",
        CUDA_MPS_PIPE_DIRECTORY=str(tmp_path / "mps"),
        XDG_RUNTIME_DIR=str(tmp_path),
        TMPDIR=str(tmp_path),
        FAKE_CUDA_LOG=str(tmp_path / "driver.log"),
        FAKE_CUDA_FAULT=str(tmp_path / "fault"),
        FAKE_CUDA_FULL=str(tmp_path / "full"),
        COTENANT_CACHE_DIR=str(cache.product_cache(tmp_path / "cache")),
    )
