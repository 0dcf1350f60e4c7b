"""`fanfold.nn.Experts` and sharded transformers models match their unsharded forms."""

import concurrent.futures
import copy
import os
import time

import pytest
import torch

import fanfold
from cases import Case, random_rows
from test_compile import compiled
from worlds import assert_raised, outcome_of

transformers = pytest.importorskip("transformers")

from fanfold.transformers import shard_experts, uneven_steps  # noqa: E402
from fanfold.transformers._optimizers import find_optimizers  # noqa: E402
from models import FAMILIES, assert_near, prompts, small_model  # noqa: E402


@pytest.mark.parametrize(
    ("experts", "busy", "capacity"),
    [(6, 6, None), (5, 5, 120), (6, 2, None)],
    ids=["even", "uneven", "a rank without rows"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_experts_match_a_dense_layer(threads, dtype, experts, busy, capacity):
    case = Case((13, 0, 6), 16, dtype=torch.float32)
    all_ids = [ids.clamp(min=0) % busy for ids in case.routings]
    whole = [
        random_rows(experts, n, torch.float32, n).view(experts, -1, k) / 4
        for n, k in ((256, 16), (128, 8))
    ]

    def body(group):
        layer = fanfold.nn.Experts(group, experts, 16, 8, capacity=capacity, dtype=dtype)
        layer.gate_up_proj, layer.down_proj = (
            layer.shard.take(w.to(dtype).requires_grad_()) for w in whole
        )
        x = case.x[group.rank].to(group.device, dtype, copy=True).requires_grad_()
        y = layer(
            x[None], *(a[group.rank].to(group.device)[None] for a in (all_ids, case.numbers))
        )[0]
        return y, *torch.autograd.grad(
            y.float().square().sum(), [x, layer.gate_up_proj, layer.down_proj]
        )

    actual = [torch.cat(parts) for parts in zip(*threads.run(3, body), strict=True)]
    leaves = x, gate_up, down = [a.clone().requires_grad_() for a in (torch.cat(case.x), *whole)]
    shares = torch.zeros(len(x), experts).scatter_add(
        1, torch.cat(all_ids), torch.cat(case.numbers)
    )
    y = torch.einsum("eth,te->th", fanfold.nn.swiglu(x @ gate_up.mT) @ down.mT, shares)
    for got, wanted in zip(
        actual, (y, *torch.autograd.grad(y.square().sum(), leaves)), strict=True
    ):
        assert_near(got[: len(wanted)], wanted, 1e-5 if dtype == torch.float32 else 3e-2)


def test_experts_compile_with_a_capacity(device):
    (group,) = fanfold.Group.local(1, device)
    layer = fanfold.nn.Experts(group, 2, 16, 8, capacity=48, dtype=torch.bfloat16)
    case = Case((9,), routing_kind="distinct")
    inputs = [array[0].to(device) for array in (case.x, case.routings, case.numbers)]
    gradients = [
        torch.autograd.grad(f(*inputs).sum(), layer.gate_up_proj)[0]
        for f in (compiled(layer), layer)
    ]
    assert_near(*gradients, 1e-2)


def test_experts_take_a_single_token_and_refuse_another_hidden_size():
    layer = fanfold.nn.Experts(fanfold.Group.local(1, "cpu")[0], 2, 16, 8)
    x, ids, weights = torch.randn(16), torch.tensor([1, 0]), torch.rand(2)
    with pytest.raises(ValueError, match="hidden size 8, but the experts take 16"):
        layer(x[:8], ids, weights)
    assert torch.equal(layer(x, ids, weights), layer(x[None], ids[None], weights[None])[0])


def test_ranks_with_one_seed_start_with_different_experts():
    weights = []
    for group in fanfold.Group.local(2, "cpu"):
        torch.manual_seed(0)
        weights.append(fanfold.nn.Experts(group, 2, 8, 8).down_proj)
    assert not torch.equal(*weights)


def check_model(threads, whole, ranks=3):
    device = threads.device

    def forward_and_backward(model, rank):
        output = model(prompts(rank, device), labels=prompts(rank, device))
        output.loss.backward()
        return output.logits

    def generate(model, rank):
        return model.generate(
            prompts(rank, device), max_new_tokens=(9, 2, 5)[rank], do_sample=False
        )

    models = [copy.deepcopy(whole) for _ in range(ranks)]

    def body(group):
        model = models[group.rank]
        shard_experts(model, group)
        logits = forward_and_backward(model, group.rank)
        return (
            logits,
            generate(model, group.rank),
            {name: p.grad for name, p in model.named_parameters()},
        )

    results = threads.run(ranks, body)
    for rank, (logits, tokens, _) in enumerate(results):
        assert_near(logits, forward_and_backward(whole, rank), 1e-4)
        assert torch.equal(tokens, generate(whole, rank).cpu())
    for name, parameter in whole.named_parameters():
        parts = [gradients[name] for *_, gradients in results]
        total = torch.cat(parts)[: len(parameter)] if ".experts." in name else sum(parts)
        assert_near(total, parameter.grad, 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_model_matches_the_whole_one(threads, family):
    check_model(threads, small_model(family, threads.device))


@pytest.mark.skipif(
    "FANFOLD_PRETRAINED" not in os.environ, reason="needs FANFOLD_PRETRAINED to name a model"
)
@pytest.mark.timeout(3600)
def test_a_sharded_pretrained_model_generates_the_same_text(threads):
    """For example ibm-granite/granite-3.1-1b-a400m-instruct, which takes 16 GB of memory."""
    name = os.environ["FANFOLD_PRETRAINED"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    whole = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(
        threads.device
    )
    texts = "The capital of France is", "One, two, three,"

    def run(model, rank):
        inputs = tokenizer(texts[rank], return_tensors="pt").to(threads.device)
        with torch.no_grad():
            logits = model(**inputs).logits
        return logits, model.generate(**inputs, max_new_tokens=(3, 8)[rank], do_sample=False)

    expected = [run(whole, rank) for rank in range(2)]
    models = whole, copy.deepcopy(whole)

    def body(group):
        shard_experts(models[group.rank], group)
        return run(models[group.rank], group.rank)

    for (logits, tokens), (wanted_logits, wanted_tokens) in zip(
        threads.run(2, body, timeout=600), expected, strict=True
    ):
        assert_near(logits, wanted_logits, 1e-4)
        assert tokens.tolist() == wanted_tokens.tolist()


def test_what_a_sharded_model_refuses(tmp_path):
    (group,) = fanfold.Group.local(1, "cpu")
    with pytest.raises(ValueError, match="no experts"):
        shard_experts(torch.nn.Linear(1, 1), group)
    model = small_model("Mixtral", "cpu")
    shard_experts(model, group)
    with pytest.raises(ValueError, match="already sharded"):
        shard_experts(model, group)
    with pytest.raises(ValueError, match="only its own experts"):
        model.save_pretrained(tmp_path)


def not_a_sum(model):
    experts = model.model.layers[1].mlp.experts

    class Normalised(type(experts)):
        def forward(self, x, ids, weights):
            return torch.nn.functional.normalize(super().forward(x, ids, weights))

    experts.__class__ = Normalised


def by_global_id(model):
    experts = model.model.layers[1].mlp.experts

    class Ranked(type(experts)):
        def forward(self, x, ids, weights):
            return super().forward(x, ids, weights * (ids + 1))

    experts.__class__ = Ranked


def quantised(model):
    experts = model.model.layers[1].mlp.experts
    experts.down_proj = torch.nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn), False)


def tied_elsewhere(model):
    model.extra = model.model.layers[1].mlp.experts.down_proj


def hooked(model):
    model.model.layers[1].mlp.experts.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (not_a_sum, "weighted sum"),
        (by_global_id, "weighted sum"),
        (quantised, "quantised"),
        (tied_elsewhere, "tied"),
        (hooked, "hooks"),
    ],
)
def test_a_refused_model_keeps_all_its_weights(change, cause):
    change(model := small_model("Mixtral", "cpu"))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=cause):
        shard_experts(model, fanfold.Group.local(2, "cpu")[0])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_layers_that_share_their_experts_or_add_a_step_to_them(threads):
    model = small_model("Mixtral", threads.device, experts_implementation="eager")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj

    class Doubled(type(first)):
        def forward(self, x, ids, weights):
            return 2 * super().forward(x, ids, weights)

    first.__class__ = Doubled
    check_model(threads, model)


def run_layers(model, order, device):
    x, ids = torch.ones(2, 32, device=device), torch.tensor([[0, 5], [3, 2]], device=device)
    return [model.model.layers[index].mlp.experts(x, ids, ids / 4) for index in order]


def test_ranks_in_different_layers(threads):
    whole, orders = small_model("Mixtral", threads.device), [(0, 1), (1, 1, 0), ()]

    def body(group):
        shard_experts(model := copy.deepcopy(whole), group)
        with uneven_steps(model):
            results = run_layers(model, orders[group.rank], group.device)
        return results, outcome_of(lambda _: run_layers(model, [group.rank % 2], group.device))(
            group
        )

    for order, (results, outcome) in zip(orders, threads.run(3, body), strict=True):
        for actual, expected in zip(results, run_layers(whole, order, threads.device), strict=True):
            assert_near(actual, expected, 1e-5)
        assert_raised(outcome, fanfold.MismatchError, "layer 1", "layer 2")


def test_a_report_counts_only_routed_tokens(threads):
    whole = small_model("Mixtral", threads.device)

    def body(group):
        shard_experts(model := copy.deepcopy(whole), group)
        model.generate(prompts(0, group.device), max_new_tokens=1 + 3 * group.rank)
        return sum(group.report().rows_per_expert)

    layers, top_k, tokens = 2, 2, 7 + 10
    assert sum(threads.run(2, body)) == layers * top_k * tokens


@pytest.mark.parametrize("family", ["Mixtral", "Llama4Text"])
def test_a_sharded_model_compiles_whole_with_a_capacity(processes, family):
    def body(group):
        model = small_model(family, group.device).bfloat16()
        ids = prompts(0, group.device)
        expected = model(ids, use_cache=False).logits
        shard_experts(model, group, capacity=32)
        logits = compiled(lambda: model(ids, use_cache=False).logits)()
        logits.sum().backward()
        experts = [w.grad.to_local() for name, w in model.named_parameters() if ".experts." in name]
        return logits, expected, all(gradient.isfinite().all() for gradient in experts)

    for logits, expected, is_finite in processes.run(2, body):
        assert_near(logits, expected, 2e-2)
        assert is_finite


def test_finding_optimisers_disturbs_no_other_thread():
    """A tuple that is being filled cannot be resized while anything else refers to it."""
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([weight])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        finding = pool.submit(lambda: [find_optimizers([weight]) for _ in range(5)])
        while not finding.done():
            assert len(tuple(time.sleep(0) for _ in range(3))) == 3
    assert finding.result() == [[optimizer]] * 5
