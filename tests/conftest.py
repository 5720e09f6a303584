"""Fixtures of the shared suite. `pytest -k cuda`, `-k simulator` or `-k cpu` selects a backend."""

import os

# Several workers may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin against XLA's.
os.environ.pop("JAXCONV_AUTOTUNE", None)
os.environ.pop("JAXCONV_IMPLEMENTATION", None)
os.environ.pop("NVIDIA_TF32_OVERRIDE", None)

import jax
import pytest

from jaxconv import _native
from jaxconv._system import devices

pytest.register_assert_rewrite("harness")
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--property-scale", type=int, default=1, help="multiplies the drawn cases")
    parser.addoption("--huge", action="store_true", help="run the tests that need 10 GB of memory")


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs 10 GB of memory, so runs only with --huge")


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs --huge")


@pytest.fixture(scope="session", autouse=True)
def _empty_tuning_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXCONV_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture
def use_device():
    """Makes the first device of a platform the default one, in every thread."""
    before = jax.config.jax_default_device
    yield lambda platform: jax.config.update("jax_default_device", jax.devices(platform)[0])
    jax.config.update("jax_default_device", before)


@pytest.fixture
def on_cpu(use_device):
    use_device("cpu")


@pytest.fixture
def simulator(on_cpu):
    """The simulator, which returns to its defaults afterwards."""
    if not _native.has_cuda:
        pytest.skip("this build has no CUDA kernels")
    _native.simulator.reset_counters()
    yield _native.simulator
    _native.simulator.configure()


@pytest.fixture
def pose(monkeypatch, simulator):
    """Makes lowering see a GPU of this architecture, or a driver with this problem."""

    def pose(gpu):
        if isinstance(gpu, int):
            simulator.configure(architecture=gpu)
            gpu = simulator.device()
        monkeypatch.setattr(devices, "local_gpu", lambda: gpu)
        monkeypatch.setattr(devices, "local_gpu_kind", lambda: "Test GPU")

    return pose


@pytest.fixture(params=["cpu", "simulator", "cuda"])
def implementation(request, use_device):
    """Each of our implementations, with its device as the default one."""
    if request.param == "simulator":
        request.getfixturevalue("simulator")
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    use_device("cuda" if request.param == "cuda" else "cpu")
    return request.param
