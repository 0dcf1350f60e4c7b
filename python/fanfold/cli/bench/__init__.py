"""Verify and then time dispatch and combine, beside the plain PyTorch way."""

import argparse
import dataclasses
import functools
import itertools
import json
import pathlib
import sys
from collections.abc import Iterator

import torch

import fanfold
from fanfold.cli import ranks as ranks_module
from fanfold.cli import routing as routing_module
from fanfold.cli.bench import report, shapes, timing, workload
from fanfold.cli.bench.baseline import Baseline
from fanfold.cli.bench.limits import Limits
from fanfold.cli.bench.shapes import Shape
from fanfold.cli.ranks import Ranks, positive
from fanfold.cli.traffic import Traffic

_SIZES = ("tokens", "hidden", "experts", "topk")
#: Calls that move less than this per rank are repeated often, to hide the launch of their graph.
_SHORT_CALL_BYTES = 32 << 20
_TIMEOUT = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ranks_module.add_arguments(parser)
    routing_module.add_arguments(parser)
    add = parser.add_argument
    add("--shape", nargs="+", choices=shapes.SHAPES, help="default: all that suit the device")
    add("--window-mib", type=positive, default=64, help="each rank's window")
    add("--tokens", type=positive, nargs="+", help="per rank; these four replace the shape's")
    add("--hidden", type=positive)
    add("--experts", type=positive)
    add("--topk", type=positive)
    add("--dtype", choices=workload.DTYPES, default="bfloat16", help="fp8 comes with scales")
    add("--sms", type=positive, nargs="+", help="per rank; threads on the CPU")
    add("--calls", nargs="+", choices=workload.CALLS, default=["dispatch", "combine"])
    add("--registered", action="store_true", help="use inputs from group.empty")
    add("--eager", action="store_true", help="do not capture the calls in CUDA graphs")
    add("--no-baseline", action="store_true", help="leave out PyTorch, which needs more memory")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--plot", type=pathlib.Path, metavar="FILE", help="draw speed and expert load")


def _chosen_shapes(options: argparse.Namespace, ranks: Ranks) -> Iterator[Shape]:
    names = options.shape
    changed = options.routing or any(getattr(options, size) for size in _SIZES)
    if names is None and ranks.device.type == "cpu":
        names = [shapes.FOR_CPUS]
    elif names is None:
        unsuited = (shapes.RECORDED, shapes.FOR_CPUS)
        names = ["hybrid"] if changed else [name for name in shapes.SHAPES if name not in unsuited]
    if shapes.RECORDED in names and options.routing is None:
        raise ValueError(f"the shape {shapes.RECORDED} needs its recording, as --routing FILE")
    for shape in map(shapes.SHAPES.__getitem__, names):
        for tokens in options.tokens or [shape.tokens]:
            yield Shape(
                "custom" if changed and options.shape is None else shape.name,
                ranks.count(options.ranks or shape.ranks),
                tokens,
                *(getattr(options, size) or getattr(shape, size) for size in _SIZES[1:]),
            )


class _Run:
    """One shape on one group."""

    def __init__(
        self, options: argparse.Namespace, ranks: Ranks, shape: Shape, sms: int | None
    ) -> None:
        self._options, self._ranks = options, ranks
        # The driver wipes freed memory in the background, which slows a call that is timed at once.
        torch.cuda.empty_cache()
        routing: routing_module.Routing = routing_module.Loads(
            torch.ones(shape.experts), shape.topk
        )
        # Among shapes that include the recorded one, the file is for that one alone.
        if shape.name == shapes.RECORDED or shapes.RECORDED not in (options.shape or []):
            routing = routing_module.choose(options, shape.experts, shape.topk)
        self._shape = dataclasses.replace(shape, experts=routing.num_experts, topk=routing.top_k)
        if routing.num_experts % shape.ranks:
            raise ValueError(
                f"{routing.num_experts} experts do not divide among {shape.ranks} ranks"
            )
        self._groups = ranks.make_groups(
            shape.ranks, sms=sms, timeout=_TIMEOUT, window_bytes=options.window_mib << 20
        )
        choices = {
            group.rank: routing.take(group.rank * shape.tokens, shape.tokens, ranks.device)
            for group in self._groups
        }
        all_ids = ranks.gather([ids.cpu() for ids, _ in choices.values()])
        self.traffic = Traffic([ids.to(ranks.device) for ids in all_ids], routing.num_experts)
        tokens = workload.make_tokens(shape.hidden, options.dtype, ranks.device)

        def prepare(group: fanfold.Group) -> workload.Workload:
            return workload.Workload(
                group, tokens, choices[group.rank], self.traffic, options.registered
            )

        self._work = dict(zip(choices, ranks.run(self._groups, prepare), strict=True))

    def _time_baseline(self, call: str) -> float | None:
        if self._options.no_baseline or call not in ("dispatch", "combine"):
            return None
        baseline = Baseline(self._ranks, list(self._work), self.traffic)
        works = self._work.values()
        if call == "dispatch":
            arrays = list(zip(*(work.x for work in works), strict=True))
            return timing.time_action(self._ranks, lambda: list(map(baseline.dispatch, arrays)))
        rows = baseline.dispatch([work.summed for work in works])
        return timing.time_action(self._ranks, lambda: baseline.combine(rows))

    def _row_bytes(self, call: str) -> int:
        work = next(iter(self._work.values()))
        return sum(array[0].nbytes for array in (work.x if call == "dispatch" else [work.summed]))

    def _floor(self, call: str, limits: Limits) -> float:
        if call == "round-trip":
            return self._floor("dispatch", limits) + self._floor("combine", limits)
        rows = self.traffic.rows_moved(call, self._options.registered)
        return limits.floor(rows, self._row_bytes(call), self._groups[0].sms, len(self._groups) > 1)

    def measure(self, call: str, limits: Limits | None) -> report.Figure:
        shape, sms, moves_rows = self._shape, self._groups[0].sms, call != "plan"
        num_bytes = len(self.traffic.row) / shape.ranks * self._row_bytes(call) * moves_rows
        num_bytes *= 2 if call == "round-trip" else 1
        calls = {rank: work.call(call) for rank, work in self._work.items()}
        microseconds = timing.time_call(
            self._ranks,
            self._groups,
            lambda group: calls[group.rank](),
            repeats=20 if num_bytes < _SHORT_CALL_BYTES else 4,
            in_graph=not self._options.eager,
        )
        return report.Figure(
            shape.name,
            call,
            shape.ranks,
            shape.tokens,
            shape.hidden,
            shape.experts,
            shape.topk,
            sms=sms,
            microseconds=microseconds,
            gbps=num_bytes / microseconds / 1e3 if moves_rows else None,
            sm_ms=sms * microseconds / 1e3 if moves_rows and limits else None,
            floor_microseconds=self._floor(call, limits) if moves_rows and limits else None,
            pytorch_microseconds=self._time_baseline(call),
        )


def main(options: argparse.Namespace) -> bool:
    if options.plot:
        report.check_plotting()
    with ranks_module.start(options) as ranks:
        chosen = list(_chosen_shapes(options, ranks))
        show = functools.partial(ranks.say, file=sys.stderr if options.json else None)
        title = f"fanfold {fanfold.__version__}, {options.dtype}, {ranks.describe()}"
        show(title)
        limits = Limits.measure(ranks) if ranks.device.type == "cuda" else None
        if limits:
            show(f"One SM moves {limits.sm_gbps:.1f} GB/s (written + read / 4).")
            show(f"Memory copies at {limits.memory_gbps:.0f} GB/s (read + written).")
        show("\n" + report.HEADING)

        figures, loads = [], {}
        for shape, sms in ranks.progress(list(itertools.product(chosen, options.sms or [None]))):
            run = _Run(options, ranks, shape, sms)
            loads[shape.name] = run.traffic.loads.tolist()
            for call in options.calls:
                figures.append(run.measure(call, limits))
                show(report.line(figures[-1]))
            del run

        if ranks.leads and options.json:
            summary = {
                "setting": title,
                "limits": limits and dataclasses.asdict(limits),
                "figures": list(map(dataclasses.asdict, figures)),
            }
            print(json.dumps(summary, indent=2))
        if ranks.leads and options.plot:
            report.plot(options.plot, title, figures, loads)
    return True
