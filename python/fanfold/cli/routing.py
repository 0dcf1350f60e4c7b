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
_Arrays = dict[str, NDArray[np.generic]]
_NAMES = ("topk_ids", "topk_weights", "num_experts", "tokens_per_expert")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--routing",
        type=pathlib.Path,
        metavar="FILE",
        help="an .npz file with topk_ids or tokens_per_expert, or either as an .npy file",
    )
    parser.add_argument(
        "--layer", type=int, help="the layer of the file (default: that of median skew)"
    )


def choose(options: argparse.Namespace, num_experts: int, top_k: int) -> Routing:
    """The file's routing if there is one, else uniformly random choices."""
    if options.routing is None:
        return Loads(torch.ones(num_experts), top_k)
    try:
        routing = _parse(_read(options.routing, options.experts), top_k, options)
    except ValueError as error:
        raise ValueError(f"{options.routing}: {error}") from None
    for flag, given, found in (
        ("--experts", options.experts, routing.num_experts),
        ("--topk", options.topk, routing.top_k),
    ):
        if given not in (None, found):
            raise ValueError(f"{flag} is {given}, but {options.routing} has {found}")
    return routing


def _read(path: pathlib.Path, num_experts: int | None) -> _Arrays:
    with path.open("rb") as file:
        try:
            if path.suffix == ".npy":
                arrays = _name_array(np.lib.format.read_array(file), num_experts)
            else:
                with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                    if not {"topk_ids", "tokens_per_expert"} & set(archive):
                        found = ", ".join(archive) or "nothing"
                        raise ValueError(
                            f"it has neither topk_ids nor tokens_per_expert, but {found}"
                        )
                    arrays = {name: np.asarray(archive[name]) for name in _NAMES if name in archive}
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"it is truncated or is not an .npz file ({error})") from None
    for name, array in arrays.items():
        if array.dtype.kind not in "iuf":
            raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    return arrays


def _name_array(array: NDArray[np.generic], num_experts: int | None) -> _Arrays:
    """Ids and loads are both tables of integers, and only their width tells them apart."""
    if array.ndim > 1 and num_experts is None:
        raise ValueError("an .npy file does not say how many experts there are; pass --experts")
    are_loads = array.ndim < 2 or array.shape[-1] == num_experts
    return {"tokens_per_expert" if are_loads else "topk_ids": array}


def _parse(arrays: _Arrays, top_k: int, options: argparse.Namespace) -> Routing:
    if "topk_ids" in arrays:
        return _parse_recording(arrays, options)
    loads = torch.from_numpy(np.atleast_2d(arrays["tokens_per_expert"]).astype(np.float64))
    if loads.dim() != 2 or loads.numel() == 0:
        raise ValueError(f"tokens_per_expert has shape {list(loads.shape)}, not [layers, experts]")
    if not (loads.isfinite() & (loads >= 0)).all():
        raise ValueError("tokens_per_expert has a count that is negative or not finite")
    return Loads(loads[_choose_layer(loads, options.layer)], top_k)


def _choose_layer(loads: torch.Tensor, layer: int | None) -> int:
    """`loads` is [layers, experts]. Recordings keep a row of zeros for each dense layer."""
    routed = loads.any(1).nonzero().flatten()
    if len(routed) == 0:
        raise ValueError("no layer has a token for any expert")
    if layer is None:
        skews = loads[routed].amax(1) / loads[routed].mean(1)
        return int(routed[skews.argsort()[len(routed) // 2]])
    if not 0 <= layer < len(loads):
        raise ValueError(f"--layer is {layer}, but there are {len(loads)} layers")
    if layer not in routed:
        raise ValueError(f"layer {layer} is dense; the first with experts is {int(routed[0])}")
    return layer


def _parse_recording(arrays: _Arrays, options: argparse.Namespace) -> Recording:
    given, count = arrays["topk_ids"], arrays.get("num_experts", np.asarray(options.experts))
    if given.ndim not in (2, 3) or given.size == 0:
        shapes = "[tokens, top-k] or [tokens, layers, top-k]"
        raise ValueError(f"topk_ids has shape {list(given.shape)}, not {shapes}")
    if given.dtype.kind == "f":
        raise ValueError(f"topk_ids must hold integers, not {given.dtype}")
    if count.size != 1 or count.dtype.kind not in "iu":
        raise ValueError("num_experts must be there as one integer, or else be given by --experts")
    num_experts = int(count.item())
    numbers = arrays.get("topk_weights", np.full(given.shape, 1 / given.shape[-1]))
    if numbers.shape != given.shape:
        raise ValueError(f"topk_weights has shape {list(numbers.shape)}, not {list(given.shape)}")
    signed = given.astype(np.int64)
    # The largest uint64 would otherwise become -1, and pass for no expert.
    signed[(signed < 0) & (given.dtype.kind == "u")] = num_experts
    by_layer = len(given), -1, given.shape[-1]
    ids = torch.from_numpy(signed).reshape(by_layer)
    for token, layer, k in ((ids < -1) | (ids >= num_experts)).nonzero()[:1].tolist():
        value = given.reshape(by_layer)[token, layer, k]
        raise ValueError(f"token {token} has id {value}, but num_experts is {num_experts}")

    layers = ids.unbind(1)
    loads = torch.stack([each[each >= 0].bincount(minlength=num_experts) for each in layers])
    if len(layers) > 1:
        # Recorders leave a dense layer's ids at zero, or at -1.
        loads[~ids.bool().any(2).any(0)] = 0
    layer = _choose_layer(loads.double(), options.layer)
    weights = torch.from_numpy(numbers.astype(np.float32)).reshape(by_layer)[:, layer]
    if not weights.isfinite().all():
        raise ValueError("topk_weights has a weight that is not finite")
    return Recording(layers[layer], weights, num_experts)
