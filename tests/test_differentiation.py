"""Every way to differentiate or trace a call is exact, or refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fanfold
from worlds import assert_raised, outcome_of


@pytest.fixture
def dirty_memory():
    """Fills every new tensor on the CPU with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def dirty_the_cache(device):
    """The GPU's allocator hands out this stream's freed memory again, as it is."""
    blocks = [torch.full((size,), torch.nan, device=device) for size in (1 << 17, 1 << 22) * 8]
    del blocks


def ids_on(group, tokens=3):
    return torch.tensor([[0, 3], [1, -1], [2, 2]], device=group.device).repeat(tokens // 3, 1)


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("tokens", [3, 3000], ids=["small", "large"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("layout", ["expert", "strided"])
def test_rows_that_no_token_owns_add_nothing_to_gradients(threads, layout, weighted, tokens):
    def body(group):
        w, bias = (torch.ones(n, device=group.device, requires_grad=True) for n in (8, 8))
        x, ids = torch.ones(tokens, 8, device=group.device), ids_on(group, tokens)
        dirty_the_cache(group.device)
        rows, plan = group.dispatch(x, ids, 4, capacity=4 * tokens + 7, layout=layout)
        y = group.combine(rows * w + bias, plan, torch.ones_like(ids) if weighted else None)
        y.sum().backward()
        return w.grad.unique().tolist(), bias.grad.unique().tolist()

    assert threads.run(2, body) == [([n * tokens // 3],) * 2 for n in (4, 6)]


@pytest.mark.usefixtures("dirty_memory")
def test_without_grad_mode_unused_rows_are_not_written():
    (group,) = fanfold.Group.local(1, "cpu")
    with torch.no_grad():
        rows, _ = group.dispatch(torch.ones(3), ids_on(group), 4, capacity=9)
    assert rows[5:].isnan().all()


def two_arrays(group, a, b):
    (first, second), _ = group.dispatch((a, b), ids_on(group), 4, capacity=9)
    return first.sum() + 100 * second.sum()


def two_dispatches(group, a, b):
    _, plan = group.dispatch(a.detach(), ids_on(group), 4, capacity=9)
    return group.dispatch(a, plan)[0].sum() + 100 * group.dispatch(b, plan)[0].sum()


def two_combines(group, a, b):
    rows, plan = group.dispatch(a.detach(), ids_on(group), 4, capacity=9)
    return sum(group.combine(rows * factor.sum(), plan).sum() for factor in (a, b))


@pytest.mark.parametrize("loss", [two_arrays, two_dispatches, two_combines])
def test_backward_passes_of_different_tensors_do_not_pair(few, loss):
    def body(group):
        leaves = [torch.ones(3, 2, device=group.device) for _ in range(2)]
        leaves[group.rank].requires_grad_()
        loss(group, *leaves).backward()

    for outcome in few.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.MismatchError, "backward pass", "gradient of array")


def test_a_hessian_through_a_weighted_combine(few):
    x, weights = (
        torch.tensor([[1.0, 2], [3, -1], [2, 2]]),
        torch.tensor([[2.0, 3], [1, 5], [-1, 4]]),
    )

    def hessian(weighted_sum, device):
        def loss(x, weights):
            return weighted_sum(x, weights).square().sum()

        return torch.autograd.functional.hessian(loss, (x.to(device), weights.to(device)))

    def body(group):
        def weighted_sum(x, weights):
            rows, plan = group.dispatch(x, ids_on(group), 4, capacity=9)
            return group.combine(rows**3, plan, weights)

        return hessian(weighted_sum, group.device)

    routed = torch.tensor([[1, 1], [1, 0], [1, 1]])
    expected = hessian(lambda x, weights: x**3 * (weights * routed).sum(1, keepdim=True), "cpu")
    for actual in few.run(2, body):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_autograd_notices_that_into_has_changed(device):
    (group,) = fanfold.Group.local(1, device)
    y, factor = torch.ones(3, device=device), torch.ones(3, device=device, requires_grad=True)
    loss = (y * factor).sum()
    group.combine(*group.dispatch(y, ids_on(group), 4), into=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


def batched_backward(function, x):
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.eye(3, device=x.device), is_grads_batched=True)


REFUSED = {
    "forward mode": (TypeError, with_a_tangent),
    "func.jvp": (TypeError, lambda f, x: torch.func.jvp(f, (x,), (x,))),
    "func.grad": (TypeError, lambda f, x: torch.func.grad(lambda x: f(x).sum())(x)),
    "func.vmap": (TypeError, lambda f, x: torch.func.vmap(f)(x[None])),
    "func.functionalize": (TypeError, lambda f, x: torch.func.functionalize(f)(x)),
    "batched gradients": (TypeError, batched_backward),
    "jit.trace": (ValueError, lambda f, x: torch.jit.trace(f, x)),
    "make_fx": (ValueError, lambda f, x: make_fx(f)(x)),
    "make_fx before dispatch": (ValueError, lambda f, x: make_fx(f, pre_dispatch=True)(x)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_follow_a_call_is_refused_and_counted(device, name):
    if name == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    (group,) = fanfold.Group.local(1, device)
    kind, transform = REFUSED[name]
    ids = ids_on(group)
    with pytest.raises(kind):
        transform(lambda x: group.combine(*group.dispatch(x, ids, 4)), torch.ones(3, device=device))
    assert group._core.num_refused == 1


def test_export_records_the_calls(device):
    (group,) = fanfold.Group.local(1, device)

    class Layer(torch.nn.Module):
        def forward(self, x, ids):
            return group.combine(*group.dispatch(x, ids, 4, capacity=9))

    x = torch.ones(3, 2, device=device)
    exported = torch.export.export(Layer(), (x, ids_on(group))).module()
    assert exported(5 * x, ids_on(group).flip(0))[:, 0].tolist() == [10, 5, 10]
    assert exported(x, ids_on(group).clamp(max=-1)).unique().tolist() == [0]
