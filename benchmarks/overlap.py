"""How much a large GEMM and a round trip slow each other."""

import statistics

import torch
from common import prepare

import fanfold
from fanfold.cli.bench.shapes import SHAPES
from fanfold.cli.traffic import PAD_MULTIPLE

SHAPE, SMS, SIZE, GEMMS = SHAPES["hybrid"], 2, 8192, 6


def main() -> None:
    groups, inputs = prepare(SHAPE, SMS)
    a, b = (torch.randn(SIZE, SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(2))

    def round_trip(group: fanfold.Group) -> None:
        mine = inputs[group.rank]
        group.combine(*group.dispatch(mine.x, mine.ids, SHAPE.experts, PAD_MULTIPLE, mine.capacity))

    side, main_stream = torch.cuda.Stream(), torch.cuda.current_stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        fanfold.run(groups, round_trip)

    def trial(moves: bool, multiplies: bool) -> tuple[float, float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            events[0].record()
            if moves:
                graph.replay()
            events[1].record()
        # The GEMMs start after the round trip does, and end before it.
        torch.cuda._sleep(400_000)
        events[2].record(main_stream)
        for _ in range(GEMMS * multiplies):
            a @ b
        events[3].record(main_stream)
        torch.cuda.synchronize()
        return events[0].elapsed_time(events[1]), events[2].elapsed_time(events[3]) / GEMMS

    def median(moves: bool, multiplies: bool) -> list[float]:
        trials = [trial(moves, multiplies) for _ in range(7)]
        return [statistics.median(times) for times in zip(*trials, strict=True)]

    (trip, _), (_, gemm), (trip_beside, gemm_beside) = (
        median(*setting) for setting in ((True, False), (False, True), (True, True))
    )
    print(f"fanfold holds {SMS * SHAPE.ranks} SMs")
    print(
        f"{SIZE}³ GEMM: {gemm:.2f} ms alone, {gemm_beside:.2f} beside "
        f"({gemm_beside / gemm - 1:+.0%})"
    )
    print(
        f"round trip: {trip:.2f} ms alone, {trip_beside:.2f} beside ({trip_beside / trip - 1:+.0%})"
    )


if __name__ == "__main__":
    main()
