import os
import pathlib
import signal

# Ranks that are queued from one thread need a hardware queue each.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import hypothesis
import pytest
import torch

import cases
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

_ONE_DOMAIN = {
    "cpu-threads": worlds.Threads("cpu"),
    "cpu-processes": worlds.Processes("cpu"),
    "gpu-threads": worlds.Threads("cuda"),
    "gpu-vector-threads": worlds.Threads("cuda", bulk_copies=False),
    "gpu-processes": worlds.Processes("cuda"),
}
_DEVICES = {"cpu": "cpu", "gpu": "cuda"}
_DOMAINS_OF_ONE = {f"{kind}-net": worlds.Domains(device) for kind, device in _DEVICES.items()}
_TOPOLOGIES = {
    f"{kind}-net-{count}x{size}": worlds.Domains(device, count, size)
    for kind, device in _DEVICES.items()
    for count, size in ((2, 2), (2, 4), (4, 2), (4, 1))
}
_WORLDS = _ONE_DOMAIN | _DOMAINS_OF_ONE | _TOPOLOGIES


def _params(*names):
    def marks(name):
        is_repeat = name in _TOPOLOGIES and not name.endswith("2x2")
        return [pytest.mark.gpu] * ("gpu" in name) + [pytest.mark.slow] * is_repeat

    return [pytest.param(_WORLDS[name], id=name, marks=marks(name)) for name in names]


@pytest.fixture(scope="session", params=_params(*_ONE_DOMAIN, *_TOPOLOGIES))
def world(request):
    """Every back end, mover and topology. Its tests take their rank count from `world.spread`."""
    return request.param


@pytest.fixture(scope="session", params=_params(*_ONE_DOMAIN, *_DOMAINS_OF_ONE))
def few(request):
    """For tests that are written for two or three ranks."""
    return request.param


@pytest.fixture(scope="session", params=_params(*_ONE_DOMAIN))
def one_domain(request):
    return request.param


@pytest.fixture(scope="session", params=_params(*_TOPOLOGIES))
def domains(request):
    return request.param


@pytest.fixture(autouse=True)
def _round_as_the_world_does(request, monkeypatch):
    for name in {"world", "few", "domains"} & set(request.fixturenames):
        monkeypatch.setattr(cases, "DOMAIN_SIZE", request.getfixturevalue(name).domain_size)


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
def bare_machine(tmp_path):
    """Options for a subprocess that has no tools, no GPU and a home that it cannot write."""
    tmp_path.chmod(0o555)
    kept = {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
    bare = {"HOME": str(tmp_path), "PATH": "", "CUDA_VISIBLE_DEVICES": "", **kept}
    yield {"env": bare, "cwd": tmp_path}
    assert not list(tmp_path.iterdir())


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
