"""The ranks that a command runs: all in this process, or one in each process of a launched job."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

import fanfold
from fanfold.cli import links
from fanfold.cli.launchers import find_job

T = TypeVar("T")


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError(f"{number} is not positive")
    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, help="under a launcher, the number of processes")
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: a GPU if there is one)")
    parser.add_argument(
        "--domain-size", type=positive, help="under a launcher, the ranks that share memory"
    )


class Ranks:
    """Ranks in this process. Lists that are said to be per rank hold only this process's."""

    leads = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def say(self, text: str, file: TextIO | None = None) -> None:
        """Prints once, however many processes there are."""
        if self.leads:
            with tqdm.external_write_mode():
                print(text, file=file, flush=True)

    def progress(self, steps: Sequence[T]) -> Iterable[T]:
        """The steps, with one progress bar if there is a terminal."""
        return tqdm(steps, leave=False, disable=None if self.leads else True)

    def count(self, wanted: int) -> int:
        return wanted

    def describe(self) -> str:
        gpu = self.device.type == "cuda"
        name = f"one {torch.cuda.get_device_name(self.device)}" if gpu else "the CPU"
        return f"ranks in one process on {name}"

    def make_groups(self, count: int, **options: Any) -> list[fanfold.Group]:
        return fanfold.Group.local(count, self.device, **options)

    def run(self, groups: list[fanfold.Group], function: Callable[[fanfold.Group], T]) -> list[T]:
        return fanfold.run(groups, function)

    def gather(self, per_rank: Sequence[T]) -> list[T]:
        """The values of all ranks."""
        return list(per_rank)

    def all_to_all(
        self, sent: Sequence[torch.Tensor], splits: list[list[int]]
    ) -> list[torch.Tensor]:
        """`splits[a][b]` rows go from rank a to rank b."""
        pieces = [array.split(sizes) for array, sizes in zip(sent, splits, strict=True)]
        return [torch.cat(received) for received in zip(*pieces, strict=True)]


class LaunchedRanks(Ranks):
    def __init__(self, device: torch.device, domain_size: int | None) -> None:
        super().__init__(device)
        self._baseline_group: Any = None
        if links.share_a_gpu(self.gather([links.locate(device)])):
            # NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own.
            os.environ.setdefault("NCCL_HOSTID", f"fanfold-rank-{dist.get_rank()}")
        elif device.type == "cuda":
            self._baseline_group = dist.new_group(backend="nccl")
        self._asked_size = domain_size
        self._domain_size = domain_size or fanfold.find_domain_size(None, device)
        self.leads = dist.get_rank() == 0

    def count(self, wanted: int) -> int:
        return dist.get_world_size()

    def describe(self) -> str:
        gpu = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if gpu else "the CPU"
        return f"ranks in a process each on {name}, in domains of {self._domain_size}"

    def make_groups(self, count: int, **options: Any) -> list[fanfold.Group]:
        return [fanfold.Group(None, self.device, domain_size=self._asked_size, **options)]

    def run(self, groups: list[fanfold.Group], function: Callable[[fanfold.Group], T]) -> list[T]:
        return [function(group) for group in groups]

    def gather(self, per_rank: Sequence[T]) -> list[T]:
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, per_rank[0])
        return gathered

    def all_to_all(
        self, sent: Sequence[torch.Tensor], splits: list[list[int]]
    ) -> list[torch.Tensor]:
        rank = dist.get_rank()
        sizes = [row[rank] for row in splits]
        received = sent[0].new_empty((sum(sizes), *sent[0].shape[1:]))
        # As bytes, since gloo lacks the narrow float types.
        dist.all_to_all_single(
            received.view(torch.uint8),
            sent[0].view(torch.uint8),
            sizes,
            splits[rank],
            self._baseline_group,
        )
        return [received]


def _choose_device(name: str | None, local_rank: int) -> torch.device:
    try:
        device = torch.device(name or fanfold.default_device().type)
    except RuntimeError:
        raise ValueError(f"--device is {name!r}; it must be cuda, cuda:N or cpu") from None
    if device.type == "cuda":
        count = torch.cuda.device_count()
        index = device.index
        if index is None:
            index = local_rank % max(count, 1)
        if index >= count:
            raise ValueError(f"--device is {name}, but PyTorch sees {count} GPUs")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def start(options: argparse.Namespace) -> Iterator[Ranks]:
    job = find_job(os.environ)
    device = _choose_device(options.device, job.local_rank if job else 0)
    if job is None:
        if options.domain_size is not None:
            raise ValueError("--domain-size needs a process for each rank, as torchrun starts them")
        yield Ranks(device)
        return
    if options.ranks not in (None, job.size):
        raise ValueError(
            f"--ranks is {options.ranks}, but the launcher started {job.size} processes"
        )
    os.environ.update(MASTER_ADDR=job.host, MASTER_PORT=str(job.port))
    if not dist.is_torchelastic_launched():
        # A shell may have inherited the variables, and its user should know what it waits for.
        print(
            f"fanfold: joining {job.host}:{job.port} as rank {job.rank} of {job.size}",
            file=sys.stderr,
        )
    dist.init_process_group("gloo", rank=job.rank, world_size=job.size)
    try:
        yield LaunchedRanks(device, options.domain_size)
    finally:
        dist.destroy_process_group()
