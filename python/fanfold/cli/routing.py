"""Where the commands get their routing: a recording, recorded loads, or chance."""

import argparse
import pathlib
import zipfile
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True)
class Recording:
    """Choices that a real model made."""

    ids: torch.Tensor
    weights: torch.Tensor
    num_experts: int

    @property
    def top_k(self) -> int:
        return self.ids.shape[1]

    def take(
        self, first: int, count: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and weights of `count` tokens. The recording repeats as often as needed."""
        index = torch.arange(first, first + count) % len(self.ids)
        return self.ids[index].to(device), self.weights[index].to(device)


@dataclass(frozen=True)
class Loads:
    """Distinct choices, drawn so that each expert gets its share of `loads`."""

    loads: torch.Tensor
    top_k: int

    @property
    def num_experts(self) -> int:
        return len(self.loads)

    def take(
        self, first: int, count: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.top_k > self.loads.count_nonzero():
            raise ValueError(
                f"top-{self.top_k} needs more than {self.loads.count_nonzero()} experts"
            )
        generator = torch.Generator(device).manual_seed(first)
        shares = self.loads.to(device, torch.float32).expand(count, -1)
        ids = torch.multinomial(shares, self.top_k, generator=generator)
        return ids, torch.rand(ids.shape, generator=generator, device=device).softmax(1)


Routing = Recording | Loads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--routing",
        type=pathlib.Path,
        metavar="FILE",
        help="an .npz file with topk_ids and num_experts, or with tokens_per_expert",
    )
    parser.add_argument(
        "--layer", type=int, help="the row of tokens_per_expert (default: that of median skew)"
    )


def choose(options: argparse.Namespace, num_experts: int, top_k: int) -> Routing:
    """The file's routing if there is one, else uniformly random choices."""
    if options.routing is None:
        return Loads(torch.ones(num_experts), top_k)
    try:
        routing = _parse(_read(options.routing), top_k, options.layer)
    except ValueError as error:
        raise ValueError(f"{options.routing}: {error}") from None
    for flag, given, found in (
        ("--experts", options.experts, routing.num_experts),
        ("--topk", options.topk, routing.top_k),
    ):
        if given not in (None, found):
            raise ValueError(f"{flag} is {given}, but {options.routing} has {found}")
    return routing


def _read(path: pathlib.Path) -> dict[str, NDArray[np.generic]]:
    names = ("topk_ids", "topk_weights", "num_experts", "tokens_per_expert")
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = {name: np.asarray(archive[name]) for name in names if name in archive}
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"it is truncated or is not an .npz file ({error})") from None
    for name, array in arrays.items():
        if array.dtype.kind not in "iuf":
            raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    return arrays


def _parse(arrays: dict[str, NDArray[np.generic]], top_k: int, layer: int | None) -> Routing:
    if "topk_ids" in arrays:
        return _parse_recording(arrays)
    if "tokens_per_expert" not in arrays:
        raise ValueError("it has neither topk_ids nor tokens_per_expert")
    loads = torch.from_numpy(np.atleast_2d(arrays["tokens_per_expert"]).astype(np.float64))
    if loads.dim() != 2 or loads.numel() == 0:
        raise ValueError(f"tokens_per_expert has shape {list(loads.shape)}, not [layers, experts]")
    if not (loads.isfinite() & (loads >= 0)).all():
        raise ValueError("tokens_per_expert has a count that is negative or not finite")
    if layer is None:
        layer = int((loads.amax(1) / loads.mean(1)).argsort()[len(loads) // 2])
    if not 0 <= layer < len(loads):
        raise ValueError(f"--layer is {layer}, but there are {len(loads)} layers")
    return Loads(loads[layer], top_k)


def _parse_recording(arrays: dict[str, NDArray[np.generic]]) -> Recording:
    ids, count = arrays["topk_ids"], arrays.get("num_experts")
    if ids.ndim != 2 or ids.size == 0:
        raise ValueError(f"topk_ids has shape {list(ids.shape)}, not [tokens, top-k]")
    if ids.dtype.kind == "f":
        raise ValueError(f"topk_ids must hold integers, not {ids.dtype}")
    if count is None or count.size != 1 or count.dtype.kind == "f":
        raise ValueError("num_experts must be there, as one integer")
    weights = arrays.get("topk_weights", np.full(ids.shape, 1 / ids.shape[1]))
    if weights.shape != ids.shape:
        raise ValueError(f"topk_weights has shape {list(weights.shape)}, not {list(ids.shape)}")
    recording = Recording(
        torch.from_numpy(ids.astype(np.int64)),
        torch.from_numpy(weights.astype(np.float32)),
        int(count.item()),
    )
    for token, k in ((recording.ids < -1) | (recording.ids >= recording.num_experts)).nonzero()[:1]:
        raise ValueError(f"token {token} has id {ids[token, k]}, but num_experts is {count.item()}")
    if not recording.weights.isfinite().all():
        raise ValueError("topk_weights has a weight that is not finite")
    return recording
