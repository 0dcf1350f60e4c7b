"""Inputs for the benchmark scripts, which run all ranks on one GPU."""

import os
from typing import NamedTuple

import torch

import fanfold
from fanfold.cli.bench.shapes import Shape
from fanfold.cli.ranks import Ranks
from fanfold.cli.routing import Loads
from fanfold.cli.traffic import Traffic

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
RANKS = Ranks(torch.device("cuda", 0))


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    #: Rows with padding.
    capacity: int


def prepare(shape: Shape, sms: int, **options: int) -> tuple[list[fanfold.Group], list[Inputs]]:
    routing = Loads(torch.ones(shape.experts), shape.topk)
    choices = [routing.take(rank, shape.tokens, RANKS.device) for rank in range(shape.ranks)]
    traffic = Traffic([ids for ids, _ in choices], shape.experts)
    inputs = [
        Inputs(torch.randn(shape.tokens, shape.hidden, device="cuda").bfloat16(), *choice, rows)
        for choice, rows in zip(choices, traffic.num_rows, strict=True)
    ]
    return RANKS.make_groups(shape.ranks, sms=sms, timeout=10, **options), inputs
