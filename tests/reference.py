"""What dispatch and combine must give, worked out in one process without fanfold."""

import collections
import itertools
from dataclasses import dataclass

import torch


@dataclass
class Layout:
    """One server's rows. `sources` has (owner, token, column) for each, or None for padding."""

    sources: list
    tokens_per_expert: list
    offsets: list
    num_dropped: int
    #: The rows that a strided layout leaves unspecified.
    gaps: list


def choices(routing):
    """(token, column, expert) of every choice, in order."""
    if routing.dtype == torch.bool:
        return [(token, expert, expert) for token, expert in routing.nonzero().tolist()]
    return [
        (token, column, expert)
        for token, ids in enumerate(routing.tolist())
        for column, expert in enumerate(ids)
        if expert >= 0
    ]


def _segments(routings, num_experts, by_token, slots):
    """The sources of every expert, or of every slot, or of every rank."""
    span = num_experts // len(routings) if by_token else 1
    holders = [expert for rank in slots for expert in rank] if slots else range(num_experts // span)
    segments, slots_of = [[] for _ in holders], {}
    for slot, key in enumerate(holders):
        slots_of.setdefault(key, []).append(slot)
    for owner, routing in enumerate(routings):
        turns = collections.defaultdict(lambda first=owner: itertools.count(first))
        for token, column, expert in choices(routing):
            mine = slots_of[expert // span]
            segment = segments[mine[next(turns[expert]) % len(mine)]]
            if by_token and segment and segment[-1][:2] == (owner, token):
                segment.pop()
            segment.append((owner, token, column))
    return segments


def layouts(routings, num_experts, pad_multiple=1, capacity=None, kind="expert", slots=None):
    segments = _segments(routings, num_experts, kind == "token", slots)
    each, result = len(segments) // len(routings), []
    for rank in range(len(routings)):
        layout = Layout([], [], [], 0, [])
        for index, segment in enumerate(segments[rank * each : (rank + 1) * each]):
            limit = (
                2**31 if capacity is None else capacity * (index + 1 if kind == "strided" else 1)
            )
            kept = min(len(segment), limit - len(layout.sources))
            layout.sources += segment + [None] * (-len(segment) % pad_multiple)
            del layout.sources[limit:]
            layout.tokens_per_expert.append(kept)
            layout.offsets.append(len(layout.sources))
            layout.num_dropped += len(segment) - kept
            if kind == "strided":
                layout.gaps += range(len(layout.sources), limit)
                layout.sources += [None] * (limit - len(layout.sources))
        result.append(layout)
    return result


def row_bytes(array):
    return array.detach().cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.numel():
        assert torch.equal(row_bytes(actual.reshape(-1)), row_bytes(expected.reshape(-1)))


def dispatch(tokens, layout):
    """`tokens` has each owner's array. Differentiable."""
    starts = [0]
    for array in tokens:
        starts.append(starts[-1] + len(array))
    everything = torch.cat([*tokens, tokens[0].new_zeros((1, *tokens[0].shape[1:]))])
    index = [-1 if source is None else starts[source[0]] + source[1] for source in layout.sources]
    return everything[torch.tensor(index, dtype=torch.int64)]


def dispatch_values(values, layout):
    picked = [0.0 if s is None else values[s[0]][s[1], s[2]].item() for s in layout.sources]
    return torch.tensor(picked, dtype=torch.float32)


def _weighted_sum(terms, dtype):
    total = torch.full_like(terms[0][-1], -0.0, dtype=torch.float32)
    for *_, weight, row in terms:
        # The product is exact in float64, as it is inside a fused multiply-add.
        total = (total.double() + weight * row.double()).float()
    return total.to(dtype)


def _sum_by(choices, senders, dtype):
    """Adds up what each sender has of a token: (column, server, weight, row), in column order."""
    runs = {}
    for choice, sender in zip(choices, senders, strict=True):
        runs.setdefault(sender, []).append(choice)
    return sorted(
        (
            (*run[-1][:2], 1.0, _weighted_sum(run, dtype)) if run[1:] else run[0]
            for run in runs.values()
        ),
        key=lambda partial: partial[0],
    )


def combine(
    rows,
    all_layouts,
    owner,
    num_tokens,
    weights=None,
    addends=(),
    invariant=False,
    domain_size=None,
):
    """The documented arithmetic, step by step. `rows` has each server's array."""
    terms = [[] for _ in range(num_tokens)]
    for server, layout in enumerate(all_layouts):
        for row, source in enumerate(layout.sources):
            if source is not None and source[0] == owner:
                _, token, column = source
                weight = 1.0 if weights is None else weights[token, column].item()
                terms[token].append((column, server, weight, rows[server][row]))

    dtype = rows[0].dtype
    result = torch.zeros((num_tokens, *rows[0].shape[1:]), dtype=dtype)
    for token, partials in enumerate(terms):
        partials.sort(key=lambda choice: choice[0])
        if not invariant:
            partials = _sum_by(partials, [server for _, server, *_ in partials], dtype)
        if not invariant and domain_size:
            by_domain = _sum_by(
                partials, [server // domain_size for _, server, *_ in partials], dtype
            )
            # Unlike a server, a forwarder weights a lone row too.
            partials = [(1.0, _weighted_sum([partial], dtype)) for partial in by_domain]
        if partials or addends:
            result[token] = _weighted_sum([*((1.0, a[token]) for a in addends), *partials], dtype)
    return result


def combine_values(row_values, all_layouts, owner, shape):
    result = torch.zeros(shape)
    for values, layout in zip(row_values, all_layouts, strict=True):
        for row, source in enumerate(layout.sources):
            if source is not None and source[0] == owner:
                result[source[1], source[2]] = values[row]
    return result


QUANTISATIONS = {"fp8": 128, "fp8-pow2": 128, "fp8-ue8m0": 128, "mxfp8": 32, "nvfp4": 16}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _e4m3(values):
    codes = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(values.isnan(), 0x7F)


def _e2m1(values):
    distances = (values.abs().clamp(max=6)[..., None].double() - _E2M1).abs()
    nearest = distances == distances.amin(-1, keepdim=True)
    codes = (nearest * torch.tensor([2, 1] * 4)).argmax(-1) + 8 * values.signbit()
    return codes.masked_fill(values.isnan(), 7).to(torch.uint8)


def quantise(x, name, global_scale=None):
    """The bytes of the elements, and the scales as float32 or as bytes."""
    block, hidden = QUANTISATIONS[name], x.shape[1]
    blocks = torch.nn.functional.pad(x.float(), (0, -hidden % block)).unflatten(1, (-1, block))
    amax = blocks.abs().nan_to_num(0, torch.inf).amax(2)
    one = torch.tensor(1.0)
    if name == "nvfp4":
        scale = torch.tensor(global_scale)
        scales = _e4m3(amax * (scale * (one / 6)))
        decoded = scales.view(torch.float8_e4m3fn).float()
        factor = (one / (decoded * (one / scale))).clamp(max=torch.finfo().max)
    elif name == "fp8":
        amax = amax.clamp(min=1e-4)
        scales, factor = amax * (one / 448), (448 * one) / amax
    else:
        exact = (amax if name == "mxfp8" else amax.clamp(min=1e-4)) * (one / 448)
        power = exact.double().log2().ceil().clamp(-127, 127 if name == "mxfp8" else None)
        factor = (2.0**-power).float()
        as_byte = (power + 127).clamp(max=255).to(torch.uint8)
        scales = (2.0**power).float() if name == "fp8-pow2" else as_byte
    scaled = (blocks * factor[..., None]).flatten(1)[:, :hidden]
    if name != "nvfp4":
        return _e4m3(scaled), scales
    codes = _e2m1(scaled)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales
