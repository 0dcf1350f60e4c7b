"""A benchmark's figures, as a table or a plot."""

import importlib.util
import pathlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    shape: str
    call: str
    ranks: int
    tokens: int
    hidden: int
    experts: int
    topk: int
    #: Per rank.
    sms: int
    microseconds: float
    #: The mean rank's rows, over the time.
    gbps: float | None
    sm_ms: float | None
    floor_microseconds: float | None
    pytorch_microseconds: float | None


_WIDTHS = {
    "shape": "<10",
    "call": "<12",
    "ranks": ">6",
    "tokens": ">7",
    "SMs": ">5",
    "µs": ">11",
    "GB/s": ">9",
    "SM·ms": ">8",
    "floor µs": ">10",
    "of floor": ">9",
    "PyTorch µs": ">12",
    "speed-up": ">9",
}


def _row(*cells: object) -> str:
    return "".join(map(format, cells, _WIDTHS.values()))


HEADING = _row(*_WIDTHS)


def line(figure: Figure) -> str:
    def show(value: float | None, form: str, divisor: float = 1) -> str:
        return "-" if value is None else form.format(value / divisor)

    return _row(
        figure.shape,
        figure.call,
        figure.ranks,
        figure.tokens,
        figure.sms,
        show(figure.microseconds, "{:.1f}"),
        show(figure.gbps, "{:.1f}"),
        show(figure.sm_ms, "{:.2f}"),
        show(figure.floor_microseconds, "{:.0f}"),
        show(figure.floor_microseconds, "{:.0%}", figure.microseconds),
        show(figure.pytorch_microseconds, "{:.0f}"),
        show(figure.pytorch_microseconds, "{:.1f}x", figure.microseconds),
    )


def check_plotting() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install 'fanfold[plot]'")


def plot(
    path: pathlib.Path, title: str, figures: list[Figure], loads: dict[str, list[int]]
) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(11, 1.8 + 0.28 * max(len(figures), 8)), layout="constrained")
    canvas.suptitle(title)
    speed, load = canvas.subplots(1, 2, width_ratios=(2, 1))
    labels = [f"{f.shape} {f.call}, {f.sms} SMs" for f in figures]
    bars = speed.barh(labels, [f.microseconds for f in figures], label="fanfold", color="#76a9d6")
    speed.bar_label(bars, fmt="%.0f", label_type="center")
    for name, marker, color, values in (
        ("hardware floor", "|", "black", [f.floor_microseconds for f in figures]),
        ("PyTorch ops, whole device", "x", "#c0392b", [f.pytorch_microseconds for f in figures]),
    ):
        points = [(value, row) for row, value in enumerate(values) if value is not None]
        if points:
            speed.plot(*zip(*points, strict=True), marker, color=color, markersize=10, label=name)
    speed.invert_yaxis()
    speed.set_xlabel("µs per call")
    canvas.legend(loc="outside lower left", ncols=3, frameon=False)

    for name, counts in loads.items():
        mean = max(sum(counts), 1) / len(counts)
        places = [100 * index / len(counts) for index in range(len(counts))]
        load.plot(places, [count / mean for count in sorted(counts, reverse=True)], label=name)
    load.set(xlabel="experts, busiest first (%)", ylabel="rows / mean", ylim=(0, None))
    load.legend(frameon=False)
    canvas.savefig(path)
