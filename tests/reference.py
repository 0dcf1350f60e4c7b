"""What dispatch and combine must give, worked out in one process without fanfold."""

from dataclasses import dataclass

import torch


@dataclass
class Layout:
    """One server's rows. `sources` has (owner, token, column) for each, or None for padding."""

    sources: list
    tokens_per_expert: list
    offsets: list
    num_dropped: int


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


def layouts(routings, num_experts, pad_multiple=1, capacity=None, by_token=False):
    ranks = len(routings)
    span = num_experts // ranks if by_token else 1
    segments = [[] for _ in range(num_experts // span)]
    for owner, routing in enumerate(routings):
        for token, column, expert in choices(routing):
            segment = segments[expert // span]
            if by_token and segment and segment[-1][:2] == (owner, token):
                segment.pop()
            segment.append((owner, token, column))

    each, limit = len(segments) // ranks, 2**31 if capacity is None else capacity
    result = []
    for rank in range(ranks):
        layout = Layout([], [], [], 0)
        for segment in segments[rank * each : (rank + 1) * each]:
            kept = max(0, min(len(segment), limit - len(layout.sources)))
            layout.sources += segment + [None] * (-len(segment) % pad_multiple)
            layout.tokens_per_expert.append(kept)
            layout.offsets.append(min(len(layout.sources), limit))
            layout.num_dropped += len(segment) - kept
        del layout.sources[limit:]
        result.append(layout)
    return result


def as_bytes(array):
    return array.detach().cpu().contiguous().view(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.numel():
        assert torch.equal(as_bytes(actual), as_bytes(expected))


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
    total = torch.full_like(terms[0][1], -0.0, dtype=torch.float32)
    for weight, row in terms:
        # The product is exact in float64, as it is inside a fused multiply-add.
        total = (total.double() + weight * row.double()).float()
    return total.to(dtype)


def combine(rows, all_layouts, owner, num_tokens, weights=None):
    """The documented arithmetic, step by step. `rows` has each server's array."""
    terms = [{} for _ in range(num_tokens)]
    for server, layout in enumerate(all_layouts):
        for row, source in enumerate(layout.sources):
            if source is not None and source[0] == owner:
                _, token, column = source
                weight = 1.0 if weights is None else weights[token, column].item()
                terms[token].setdefault(server, []).append((column, weight, rows[server][row]))

    dtype = rows[0].dtype
    result = torch.zeros((num_tokens, *rows[0].shape[1:]), dtype=dtype)
    for token, by_server in enumerate(terms):
        addends = []
        for run in by_server.values():
            columns, *term = zip(*sorted(run, key=lambda t: t[0]), strict=True)
            run = list(zip(*term, strict=True))
            addend = run[0] if len(run) == 1 else (1.0, _weighted_sum(run, dtype))
            addends.append((columns[-1], addend))
        if addends:
            result[token] = _weighted_sum([a for _, a in sorted(addends, key=lambda a: a[0])], dtype)
    return result


def combine_values(row_values, all_layouts, owner, shape):
    result = torch.zeros(shape)
    for values, layout in zip(row_values, all_layouts, strict=True):
        for row, source in enumerate(layout.sources):
            if source is not None and source[0] == owner:
                result[source[1], source[2]] = values[row]
    return result
