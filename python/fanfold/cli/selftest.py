"""Check the set-up, then run random round trips with delays against a reference."""

import argparse
import platform
import random
import socket
import time

import psutil
import torch
from tqdm import tqdm

import fanfold
from fanfold.cli import info, links
from fanfold.cli import ranks as ranks_module
from fanfold.cli.ranks import Ranks, positive
from fanfold.cli.traffic import Traffic

#: Round trips with one shape. Their values all differ, and are checked together.
_BURST = 50
_TIMEOUT = 60
_LONGEST_DELAY_SECONDS = 1e-3
_CYCLES_PER_SECOND = 1.5e9
_MIB = 1 << 20


class _Burst:
    """Every rank draws the same one. Its numbers are small, so that every sum is exact."""

    def __init__(self, seed: int, num_ranks: int, length: int, device: torch.device) -> None:
        chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.seed, self._length = seed, length
        self._dtype = chance.choice([torch.bfloat16, torch.float16, torch.float32])
        self._experts = num_ranks * chance.choice([1, 3, 16])
        self._pad_multiple = chance.choice([1, 8])
        top_k, most_tokens = chance.choice([1, 2, 8]), chance.choice([4, 40, 400, 3000])
        # Enough elements to go round the ring, and few enough to check quickly.
        budget = (1 << 21 if device.type == "cuda" else 1 << 16) // most_tokens // top_k
        hidden = chance.choice([h for h in (1, 8, 72, 515, 2048, 7168) if h <= budget])
        counts = [
            chance.choice([0, most_tokens, chance.randint(1, most_tokens)])
            for _ in range(num_ranks)
        ]
        self.description = (
            f"tokens {counts}, hidden {hidden}, top-{top_k}, {self._experts} experts, {self._dtype}"
        )

        def draw(low: int, high: int, width: int) -> tuple[torch.Tensor, ...]:
            numbers = torch.randint(low, high, (sum(counts), width), generator=generator)
            return tuple(numbers.to(device).split(counts))

        self._ids, self._weights = draw(-1, self._experts, top_k), draw(1, 3, top_k)
        self._codes = draw(0, 7 * length, hidden)
        self._traffic = Traffic(self._ids, self._experts, self._pad_multiple)

    def _values(self, codes: torch.Tensor) -> torch.Tensor:
        """[round trips, tokens, hidden]."""
        trips = torch.arange(self._length, dtype=torch.int32, device=codes.device)[:, None, None]
        return ((codes.int() + trips) * (trips + 1) % 15 - 7).to(self._dtype)

    def count_wrong(self, group: fanfold.Group) -> int:
        rank = group.rank
        shared, own = random.Random(self.seed), random.Random(f"{self.seed} {rank}")
        ids, weights = self._ids[rank], self._weights[rank].float()
        xs = self._values(self._codes[rank])
        all_rows, ys, plan = [], [], None
        for x in xs:
            _maybe_delay(own, group.device)
            if plan is None or shared.random() < 0.5:
                capacity = None if shared.random() < 0.1 else self._traffic.num_rows[rank]
                rows, plan = group.dispatch(x, ids, self._experts, self._pad_multiple, capacity)
            else:
                rows, _ = group.dispatch(x, plan, defer=own.random() < 0.2)
            _maybe_delay(own, group.device)
            all_rows.append(rows)
            ys.append(group.combine(rows, plan, weights, invariant=shared.random() < 0.2))
        group.check()

        sources = self._traffic.sources(rank)
        expected_rows = self._values(torch.cat(self._codes)[sources]) * (sources >= 0)[:, None]
        expected_ys = xs * (weights * (ids >= 0)).sum(1, keepdim=True)
        return int(
            (torch.stack(all_rows) != expected_rows).sum() + (torch.stack(ys) != expected_ys).sum()
        )


def _maybe_delay(chance: random.Random, device: torch.device) -> None:
    if chance.random() < 0.03:
        seconds = chance.random() * _LONGEST_DELAY_SECONDS
        if device.type == "cuda":
            torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
        else:
            time.sleep(seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ranks_module.add_arguments(parser)
    parser.add_argument("--round-trips", type=positive, default=2000)
    parser.add_argument("--seconds", type=positive, default=600, help="stop early after this long")
    parser.add_argument("--seed", type=int, default=0)


def _describe_rank(group: fanfold.Group) -> str:
    name = (
        torch.cuda.get_device_name(group.device)
        if group.device.type == "cuda"
        else platform.machine()
    )
    domain = group.rank // group.domain_size
    return f"{socket.gethostname()}, domain {domain}, {group.device} ({name}), sms={group.sms}"


def _reaches_everyone(group: fanfold.Group) -> bool:
    """Sends every rank its number from a registered tensor."""
    ranks = torch.arange(group.num_ranks, device=group.device)[:, None]
    x = group.empty((group.num_ranks, 4096), torch.float32).copy_(ranks)
    rows, plan = group.dispatch(x, ranks, group.num_ranks)
    return bool((rows == group.rank).all()) and torch.equal(group.combine(rows, plan), x)


def _memory(device: torch.device) -> str:
    text = f"{psutil.Process().memory_info().rss / _MIB:.0f} MiB resident"
    if device.type == "cuda":
        text += f", {torch.cuda.memory_allocated(device) / _MIB:.1f} MiB in GPU tensors"
    return text


def _soak(options: argparse.Namespace, ranks: Ranks, count: int) -> bool:
    say = ranks.say
    # The small window sends the same batches round its ring many times.
    families = [
        ranks.make_groups(count, timeout=_TIMEOUT, window_bytes=size) for size in (64 * _MIB, _MIB)
    ]
    for rank, text in enumerate(ranks.gather([_describe_rank(group) for group in families[0]])):
        say(f"rank {rank}: {text}")
    reached = all(ranks.gather(ranks.run(families[0], _reaches_everyone)))
    say(f"set-up: {'every rank reaches every other' if reached else 'WRONG DATA between ranks'}")

    locations = ranks.gather([links.locate(group.device) for group in families[0]])
    say(f"links crossed: {links.describe_links(locations, families[0][0].domain_size)}")

    start, done, wrong, warm = time.monotonic(), 0, 0, ""
    for first in ranks.progress(range(0, options.round_trips, _BURST)):
        done = min(first + _BURST, options.round_trips)
        burst = _Burst(options.seed + first, count, done - first, ranks.device)
        counts = ranks.gather(ranks.run(families[burst.seed // _BURST % 2], burst.count_wrong))
        wrong = sum(counts)
        if wrong:
            say(
                f"wrong elements on each rank: {counts}, "
                f"with --seed {burst.seed}: {burst.description}"
            )
        del burst
        if not warm and done >= options.round_trips / 5:
            warm = _memory(ranks.device)
        if wrong or any(ranks.gather([time.monotonic() - start > options.seconds])):
            break
    say(f"soak: {done} round trips in {time.monotonic() - start:.0f} s, {wrong} wrong elements")
    say(f"memory: {warm or '-'} after a fifth; {_memory(ranks.device)} at the end")
    return reached and not wrong


def main(options: argparse.Namespace) -> bool:
    with ranks_module.start(options) as ranks:
        say = ranks.say
        say(info.versions())
        try:
            passed = _soak(options, ranks, ranks.count(options.ranks or 4))
        except fanfold.Error as error:
            tqdm.write(f"{type(error).__name__}: {error}")
            passed = False
        say(f"selftest {'passed' if passed else 'FAILED'}")
        return passed
