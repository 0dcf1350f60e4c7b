"""Making the core's groups, in one process or across several."""

import warnings
from numbers import Real
from typing import Any, NamedTuple

import torch

from fanfold import _core
from fanfold._gloo import GlooTransport
from fanfold._peers import Peers


class Settings(NamedTuple):
    """A group's arguments, as the user gave them."""

    sms: Any
    timeout: Any
    window_bytes: Any
    on_timeout: Any
    bulk_copies: Any
    domain_size: Any = None


class State(NamedTuple):
    """What a group's kernels use. The core keeps it alive, and so does a graph that captured it."""

    mask: torch.Tensor | None
    waited_ns: torch.Tensor
    rows_per_expert: torch.Tensor
    #: Of every rank in this process, since a late one may read the tensors of one that failed.
    registered: list[Any]

    @torch.inference_mode(False)
    def of(self, rank: int) -> "State":
        mask = None if self.mask is None else self.mask[rank]
        return State(mask, self.waited_ns[rank], self.rows_per_expert[rank], self.registered[rank])


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph cannot capture set-up; do it before the capture")


def _optional(name: str, value: Any) -> int | None:
    return None if value is None else _core.integer(name, value, bits=32)


def _checked(num_ranks: int, device: torch.device, settings: Settings) -> Settings:
    """The same settings, in the types that the core takes."""
    if not isinstance(settings.timeout, Real):
        raise TypeError(
            f"timeout must be a number of seconds, not {type(settings.timeout).__name__}"
        )
    if settings.on_timeout not in ("raise", "mask"):
        raise ValueError(f"on_timeout is {settings.on_timeout!r}; it must be 'raise' or 'mask'")
    checked = settings._replace(
        sms=_optional("sms", settings.sms),
        timeout=float(settings.timeout),
        window_bytes=_core.integer("window_bytes", settings.window_bytes),
        bulk_copies=bool(settings.bulk_copies),
        domain_size=_optional("domain_size", settings.domain_size),
    )
    _core.check_options(num_ranks, _options(device, checked))
    return checked


def _options(device: torch.device, settings: Settings, state: State | None = None) -> _core.Options:
    sms, timeout, window_bytes, _, bulk_copies, domain_size = settings
    options = _core.Options(device.index, sms, timeout, window_bytes, bulk_copies, domain_size)
    if state is not None:
        options.set_counters(*(0 if tensor is None else tensor.data_ptr() for tensor in state[:3]))
    return options


def _state(num_ranks: int, num_local: int, device: torch.device, settings: Settings) -> State:
    """With a row for each rank in this process."""
    # Not inference tensors, which could not be changed outside inference mode.
    with torch.inference_mode(False):
        waited = torch.zeros(num_local, num_ranks, dtype=torch.int64, device=device)
        masks = settings.on_timeout == "mask"
        mask = torch.zeros_like(waited, dtype=torch.int32) if masks else None
        rows = waited.new_zeros(num_local, _core.MAX_EXPERTS)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return State(mask, waited, rows, [[] for _ in range(num_local)])


def connect(peers: Peers, given: Settings) -> tuple[_core.Group, State]:
    device = peers.device
    peers.begin("Group")
    settings = peers.attempt(lambda: _checked(peers.num_ranks, device, given))
    shared = {
        name: getattr(settings, name) for name in ("window_bytes", "on_timeout", "domain_size")
    }
    peers.agree({"the kind of device": device.type, **shared})
    notes: list[str] = []
    # On the CPU, the size decides whether there is a transport to bring.
    if settings.domain_size is None and device.type == "cpu":
        found = _core.find_domains(peers.bootstrap(), None)
        settings = settings._replace(domain_size=found.size)
        notes += [found.warning] if found.warning and peers.rank == 0 else []
    state = peers.attempt(lambda: _state(peers.num_ranks, 1, device, settings))
    options = _options(device, settings, state)
    needs_gloo = device.type == "cpu" and settings.domain_size < peers.num_ranks
    transport = GlooTransport(peers, settings.timeout) if needs_gloo else None
    core = _core.connect(peers.bootstrap(), options, transport, device, state, notes)
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=3)
    return core, state.of(0)


def local(ranks: Any, device: torch.device, given: Settings) -> list[tuple[_core.Group, State]]:
    count = _core.integer("ranks", ranks, bits=32)
    settings = _checked(count, device, given._replace(domain_size=count))
    state = _state(count, count, device, settings)
    cores = _core.local(count, _options(device, settings, state), device, state)
    return [(core, state.of(core.rank)) for core in cores]
