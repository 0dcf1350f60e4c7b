"""What this GPU can move, and the floor that this sets for a call."""

from dataclasses import dataclass

import torch

from fanfold import _core
from fanfold.cli.bench.timing import time_action
from fanfold.cli.ranks import Ranks
from fanfold.cli.traffic import Rows

#: An SM spends this much on reading a byte, for each unit that it spends on writing one.
_READ_COST = 0.25
_LEAST_MICROSECONDS = 20.0


@dataclass(frozen=True)
class Limits:
    #: Bytes written plus a quarter of the bytes read, by one SM.
    sm_gbps: float
    #: Bytes read plus bytes written, by the whole GPU.
    memory_gbps: float

    @classmethod
    def measure(cls, ranks: Ranks) -> "Limits":
        source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device=ranks.device)
        target = torch.empty_like(source)
        small = len(source) // 16
        stream = torch.cuda.current_stream().cuda_stream
        on_one_sm = time_action(
            ranks, lambda: _core.copy_on_one_sm(target.data_ptr(), source.data_ptr(), small, stream)
        )
        on_all = time_action(ranks, lambda: target.copy_(source))
        return cls((1 + _READ_COST) * small / on_one_sm / 1e3, 2 * len(source) / on_all / 1e3)

    def floor(self, rows: Rows, row_bytes: int, sms: int, shares_gpu: bool) -> float:
        """Microseconds. It knows nothing of links between GPUs."""
        busiest = float((rows.written + _READ_COST * rows.read).max())
        traffic = rows.written + rows.read
        in_memory = float(traffic.sum() if shares_gpu else traffic.max())
        nanoseconds = row_bytes * max(busiest / sms / self.sm_gbps, in_memory / self.memory_gbps)
        return max(nanoseconds / 1e3, _LEAST_MICROSECONDS)
