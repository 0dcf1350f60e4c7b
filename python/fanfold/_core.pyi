from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

_AllGather: TypeAlias = Callable[[bytes], bytes]
_Payload: TypeAlias = tuple[int, int, int, int, int, int]
_Quantise: TypeAlias = tuple[int, int, int, int]
_Planning: TypeAlias = tuple[tuple[int | None, ...], int, int, int]

BUILT_WITH_CUDA: bool
CUDA_ARCHITECTURES: str
MAX_EXPERTS: int
MIN_WINDOW_BYTES: int
DEFAULT_WINDOW_BYTES: int

class Error(RuntimeError): ...
class RoutingError(Error): ...
class MismatchError(Error): ...
class CapacityError(Error): ...
class PeerTimeout(Error): ...

class Options:
    def __init__(
        self,
        gpu: int | None,
        sms: int | None,
        timeout: float,
        window_bytes: int,
        bulk: bool,
        domain_size: int | None,
        /,
    ) -> None: ...
    def set_counters(self, mask: int, waited_ns: int, rows_per_expert: int, /) -> None: ...

class Bootstrap:
    def __init__(self, rank: int, num_ranks: int, all_gather: _AllGather, /) -> None: ...

class Plan:
    num_rows: int
    tokens_per_expert: int
    offsets: int
    num_dropped: int

class Group:
    rank: int
    num_ranks: int
    domain_size: int
    most_segments: int
    network_bytes: int
    sms: int
    def plan_bytes(self, planning: _Planning, /) -> int: ...
    def adopt(self, planning: _Planning, /) -> Plan: ...
    def plan(
        self,
        planning: _Planning,
        dispatches: bool,
        payloads: Sequence[_Payload],
        source: int,
        to: int,
        quantise: _Quantise,
        defer: bool,
        stream: int,
        /,
    ) -> Plan: ...
    def dispatch(
        self,
        plan: Plan,
        payloads: Sequence[_Payload],
        source: int,
        to: int,
        quantise: _Quantise,
        defer: bool,
        stream: int,
        /,
    ) -> None: ...
    def combine(
        self,
        plan: Plan,
        payload: _Payload,
        addresses: Sequence[int],
        invariant: bool,
        defer: bool,
        stream: int,
        /,
    ) -> None: ...
    def receive(self, stream: int, /) -> None: ...
    def take_timeouts(self) -> list[int]: ...
    def combine_backward(
        self, plan: Plan, payload: _Payload, rows: int, source: int, to: int, stream: int, /
    ) -> None: ...
    def reject(self, stream: int, /) -> None: ...
    def check(self, stream: int, /) -> None: ...
    def close(self, stream: int, /) -> None: ...
    def cancel(self) -> None: ...
    def enter_threads(self) -> None: ...
    def leave_thread(self) -> None: ...
    def register_memory(self, addresses: Sequence[int], num_bytes: int, /) -> None: ...
    def unregister_memory(self, address: int, /) -> None: ...

def copy_on_one_sm(to: int, source: int, num_bytes: int, stream: int, /) -> None: ...
def dtype_code(name: str, /) -> int: ...
def check_options(num_ranks: int, options: Options, /) -> None: ...
def most_plan_bytes(
    spec: tuple[int | None, ...], num_ranks: int, domain_size: int, window_bytes: int, /
) -> int: ...
def placement_table(slots: Sequence[int], num_experts: int, /) -> tuple[list[int], int]: ...
def window_bytes_for(
    ranks: int, tokens: int, top_k: int, experts: int, row_bytes: int, masking: bool, /
) -> int: ...
def local(num_ranks: int, owned: object, options: Options, /) -> list[Group]: ...
def can_share(gpu: int, other_gpu: int, /) -> bool: ...
def find_domain_size(bootstrap: Bootstrap, gpu: int | None, /) -> int: ...
def connect(
    bootstrap: Bootstrap, options: Options, transport: object, owned: object, /
) -> Group: ...
def share_memory(
    bootstrap: Bootstrap, domain_size: int, gpu: int | None, num_bytes: int, /
) -> tuple[torch.Tensor, list[int]]: ...
