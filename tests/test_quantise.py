"""Quantising inside dispatch gives the bits of quantising first."""

import pytest
import torch

import fanfold
import reference
from cases import Case, random_rows
from reference import QUANTISATIONS, assert_same_bits
from worlds import outcome_of

GLOBAL_SCALE = 37.5


def options_for(name, scale_layout="rows"):
    global_scale = GLOBAL_SCALE if name == "nvfp4" else None
    return {"quantise": name, "scale_layout": scale_layout, "global_scale": global_scale}


def with_edge_values(case):
    for x in case.x:
        x *= 2.0 ** torch.linspace(-20, 12, len(x))[:, None].round()
    x = case.x[0]
    x[0], x[1], x[2, :130] = 0, -0.0, torch.nan
    x[3, 5], x[4, 7], x[5, 9], x[6], x[7, 1] = torch.nan, torch.inf, -torch.inf, 1e-39, 3e38
    return case


def scale_bytes(rows, scale_layout, count, width):
    """[rows, bytes], whatever the layout. Padding within a row must be zero."""
    scales = rows.scales.cpu()
    if scale_layout != "swizzled":
        scales = reference.row_bytes(scales)
    else:
        *experts, padded_rows, padded_width = scales.shape
        assert (padded_rows % 128, padded_width % 4) == (0, 0)
        r, c = torch.arange(count)[:, None], torch.arange(padded_width)
        place = (
            (r // 128 * (padded_width // 4) + c // 4) * 512
            + r % 32 * 16
            + r % 128 // 32 * 4
            + c % 4
        )
        scales = scales.view(torch.uint8).view(*experts, -1)[..., place]
    return scales[..., :width], scales[..., width:]


def check(world, case, name, scale_layout="rows", **group_options):
    def body(group):
        rank = group.rank
        rows, plan = case.dispatch(group, **options_for(name, scale_layout))
        made = [reference.quantise(x, name, GLOBAL_SCALE) for x in case.x]
        elements, scales = (
            [array.view(torch.uint8) for array in arrays] for arrays in zip(*made, strict=True)
        )
        assert_same_bits(
            case.specified(rank, rows.elements.view(torch.uint8)),
            reference.dispatch(elements, case.layouts[rank]),
        )
        found, padding = scale_bytes(rows, scale_layout, plan.row_shape[-1], scales[0].shape[1])
        assert_same_bits(
            case.specified(rank, found), reference.dispatch(scales, case.layouts[rank])
        )
        assert not case.specified(rank, padding).any()
        return rows.scales.stride()

    return world.run(case.ranks, body, **group_options)


@pytest.mark.parametrize("name", QUANTISATIONS)
@pytest.mark.parametrize(
    ("window_bytes", "defer"),
    [(1 << 20, False), (64 << 20, False), (64 << 20, True)],
    ids=["ring", "pull", "push"],
)
def test_every_format_on_every_path(world, name, window_bytes, defer):
    case = Case(world.spread(40, 9), 2896, top_k=3, pad_multiple=4, capacity=200, defer=defer)
    check(world, with_edge_values(case), name, window_bytes=window_bytes, sms=2)


@pytest.mark.parametrize("name", QUANTISATIONS)
def test_every_bfloat16_value(threads, name):
    case = Case((512,), 256, 1, 1, routing_kind="distinct")
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    order = torch.randperm(2**16, generator=torch.Generator().manual_seed(0))
    # In order, blocks hold close neighbours; in part shuffled, they span many octaves.
    case.x = [
        torch.cat([every, every[order.view(-1, 2048).sort(0).values].flatten()]).view(512, 256)
    ]
    check(threads, case, name)


@pytest.mark.parametrize("window_bytes", [1 << 20, 64 << 20], ids=["ring", "direct"])
@pytest.mark.parametrize("layout", ["expert", "strided"])
@pytest.mark.parametrize(
    ("name", "scale_layout"),
    [("fp8", "columns"), ("fp8-ue8m0", "columns"), ("mxfp8", "swizzled"), ("nvfp4", "swizzled")],
)
def test_scales_lie_as_gemms_read_them(world, name, scale_layout, layout, window_bytes):
    capacity = 128 if layout == "strided" else 210
    case = Case(
        world.spread(50, 33), 656, top_k=3, pad_multiple=16, capacity=capacity, layout=layout
    )
    for strides in check(
        world, with_edge_values(case), name, scale_layout, window_bytes=window_bytes
    ):
        if scale_layout == "columns":
            assert strides[-2:] == (1, 128 if layout == "strided" else 212)


def test_scales_that_the_caller_made_can_lie_in_columns(world):
    case = Case(world.spread(13, 6), 32)
    scales = [random_rows(n, 5, torch.float32, n) for n in case.tokens]

    def body(group):
        x = case.x[group.rank].to(group.device), scales[group.rank].to(group.device)
        (_, rows), _ = group.dispatch(
            x, case.routings[group.rank].to(group.device), case.num_experts, scale_layout="columns"
        )
        return rows, rows.stride(0)

    for rank, (rows, stride) in enumerate(world.run(case.ranks, body)):
        assert_same_bits(rows, reference.dispatch(scales, case.layouts[rank]))
        assert stride == 1


@pytest.mark.parametrize(
    ("name", "scale_layout", "error"),
    [
        ("fp8", "columns", 0.04),
        ("fp8-ue8m0", "columns", 0.04),
        ("mxfp8", "swizzled", 0.04),
        ("nvfp4", "swizzled", 0.13),
    ],
)
def test_rows_decode_and_gradients_pass_straight_through(few, name, scale_layout, error):
    case = Case((20, 11), 272, routing_kind="distinct")

    def body(group):
        x = case.x[group.rank].to(group.device, copy=True).requires_grad_()
        ids = case.routings[group.rank].to(group.device)
        (rows, _, values), plan = group.dispatch(
            (x, ids), ids, 4, values=ids, **options_for(name, scale_layout)
        )
        assert len(values) == plan.num_rows
        decoded = rows.dequantise()
        group.combine(decoded, plan).backward(x.detach())
        return decoded, x.grad

    for rank, (decoded, gradient) in enumerate(few.run(2, body)):
        expected = reference.dispatch(case.x, case.layouts[rank]).float()
        assert (decoded - expected).norm() < error * expected.norm()
        assert_same_bits(gradient, 2 * case.x[rank])


@pytest.mark.parametrize(
    ("width", "dtype", "options", "pattern"),
    [
        (24, torch.bfloat16, {"quantise": "fp8"}, "multiple of 16"),
        (32, torch.float16, {"quantise": "fp8"}, "bfloat16"),
        (32, torch.bfloat16, {"quantise": "int4"}, "must be one of"),
        (32, torch.bfloat16, {"quantise": "nvfp4"}, "global_scale"),
        (32, torch.bfloat16, {"quantise": "fp8", "scale_layout": "swizzled"}, "does not suit"),
        (32, torch.bfloat16, {"quantise": "mxfp8", "scale_layout": "columns"}, "does not suit"),
        (32, torch.bfloat16, {"scale_layout": "columns"}, "second array"),
    ],
    ids=str,
)
def test_what_cannot_be_quantised_is_refused(device, width, dtype, options, pattern):
    (group,) = fanfold.Group.local(1, device)
    ids = torch.zeros(2, 1, dtype=torch.int32, device=device)
    with pytest.raises((TypeError, ValueError), match=pattern):
        group.dispatch(torch.ones(2, width, dtype=dtype, device=device), ids, 1, **options)


def test_ranks_must_share_the_global_scale(few):
    def body(group):
        Case((2, 2), 32).dispatch(group, quantise="nvfp4", global_scale=1 + group.rank)

    for outcome in few.run(2, outcome_of(body)):
        assert isinstance(outcome, fanfold.MismatchError)
        assert "global scale of 2" in str(outcome)


@pytest.mark.gpu
def test_a_real_fp8_gemm_reads_the_output():
    from torch.nn.functional import ScalingType, scaled_mm

    case = Case((200, 56), 512, 1, 1, pad_multiple=128, routing_kind="distinct")
    weight = random_rows(256, 512, torch.float8_e4m3fn, 1)

    def body(group):
        (elements, scales), _ = case.dispatch(group, quantise="fp8", scale_layout="columns")
        ones = torch.ones(2, 4, device="cuda").T
        recipes = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
        return scaled_mm(elements, weight.cuda().T, scales, recipes[0], ones, recipes[1]).cpu()

    for rank, product in enumerate(fanfold.run(fanfold.Group.local(2, "cuda"), body)):
        expected = reference.dispatch(case.x, case.layouts[rank]).float() @ weight.float().T
        assert (product - expected).norm() < 0.04 * expected.norm()
