"""The named shapes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    name: str
    ranks: int
    #: Per rank.
    tokens: int
    hidden: int
    experts: int
    topk: int


#: Its routing is a recording, which the user supplies.
RECORDED = "olmoe"
FOR_CPUS = "small"

SHAPES = {
    shape.name: shape
    for shape in (
        Shape("hybrid", 8, 4096, 7168, 64, 8),
        Shape("deepseek", 8, 4096, 7168, 256, 8),
        Shape("qwen3", 8, 4096, 2048, 128, 8),
        Shape("mixtral", 8, 4096, 4096, 8, 2),
        Shape("wide", 16, 2048, 7168, 256, 8),
        Shape(RECORDED, 8, 4096, 2048, 64, 8),
        Shape(FOR_CPUS, 2, 2048, 2048, 64, 8),
    )
}
