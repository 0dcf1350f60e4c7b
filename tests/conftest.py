import os
import pathlib
import signal

# Ranks that are queued from one thread need a hardware queue each.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import hypothesis
import pytest
import torch

import worlds

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

_WORLDS = {
    "cpu-threads": worlds.Threads("cpu"),
    "cpu-processes": worlds.Processes("cpu"),
    "gpu-threads": worlds.Threads("cuda"),
    "gpu-vector-threads": worlds.Threads("cuda", bulk_copies=False),
    "gpu-processes": worlds.Processes("cuda"),
}


def _params(*names):
    return [
        pytest.param(_WORLDS[name], id=name, marks=[pytest.mark.gpu] if "gpu" in name else [])
        for name in names
    ]


@pytest.fixture(scope="session", params=_params(*_WORLDS))
def world(request):
    """Every back end, mover and way to start ranks."""
    return request.param


@pytest.fixture(scope="session", params=_params("cpu-threads", "gpu-threads"))
def threads(request):
    return request.param


@pytest.fixture(scope="session", params=_params("cpu-processes", "gpu-processes"))
def processes(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def recording():
    """Finds a routing file that was recorded from a real model."""

    def find(name):
        path = pathlib.Path(os.environ.get("FANFOLD_RECORDINGS", "recordings"), name)
        if not path.exists():
            pytest.skip(f"needs {name} in the folder that FANFOLD_RECORDINGS names")
        return path

    return find


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_sessionfinish():
    worlds.close_pools()
