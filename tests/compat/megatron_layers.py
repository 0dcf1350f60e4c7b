"""Runs Megatron-Core's own MoELayer under two dispatchers, in one process of a pool."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

HIDDEN = 64


@contextlib.contextmanager
def without_a_gpu():
    """Megatron names CUDA in a few places that have nothing to do with dispatch."""
    from megatron.core.transformer.moe import token_dispatcher

    def on_cpu(factory):
        return lambda *args, **options: factory(*args, **options | {"device": "cpu"})

    def to_host(tensor, as_numpy=False, record_stream=False):
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    with (
        mock.patch("torch.zeros", on_cpu(torch.zeros)),
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("torch.cuda.stream", return_value=contextlib.nullcontext()),
        mock.patch("torch.cuda.is_available", return_value=False),
        mock.patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", to_host),
    ):
        yield


@contextlib.contextmanager
def with_uneven_collectives():
    """gloo lacks two collectives that Megatron's own dispatcher needs for tensor parallelism."""

    def all_gather(outputs, mine, group):
        outputs[group.rank()].copy_(mine)
        for rank, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=rank)

    def reduce_scatter(output, inputs, group):
        sums = torch.cat(inputs).float()
        dist.all_reduce(sums, group=group)
        output.copy_(sums.split([len(part) for part in inputs])[group.rank()])

    with mock.patch.multiple(dist, all_gather=all_gather, reduce_scatter=reduce_scatter):
        yield


def build_layers(device, **options):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=2,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_moe_experts=8,
        moe_ffn_hidden_size=32,
        moe_router_topk=2,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        **options,
    )
    build = get_moe_module_spec(use_te=False, num_experts=8, moe_grouped_gemm=False)
    layers = torch.nn.ModuleList(build(config=config, layer_number=n) for n in (1, 2))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in layers.named_parameters():
        # Routers are the same on every rank, and experts are not.
        generator.manual_seed(
            sum(name.encode()) + ("router" not in name) * 10_000 * dist.get_rank()
        )
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 6)
    return layers.to(device)


def two_micro_batches(layers, device, tokens):
    """Both forward passes come before either backward pass, so four handles are alive."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    inputs = [torch.randn(tokens, 1, HIDDEN, generator=generator) for _ in range(2)]
    inputs = [x.to(device, torch.bfloat16).requires_grad_() for x in inputs]
    # Each layer gets the same input, so that a rounding cannot change the second one's routing.
    outputs = [layers[0](x)[0] * layers[1](x)[0] for x in inputs]
    outputs[1].sum().backward()
    outputs[0].float().square().sum().backward()
    results = {f"output {i}": y for i, y in enumerate(outputs)}
    results |= {f"input gradient {i}": x.grad for i, x in enumerate(inputs)}
    return results | {name: parameter.grad for name, parameter in layers.named_parameters()}


def compare(device, tokens, expert_tensor_parallel, shared, flex):
    """The relative difference between `alltoall` and `flex` in each output and gradient."""
    from megatron.core import parallel_state
    from megatron.core.transformer.moe import fused_a2a

    sizes = {
        "expert_model_parallel_size": dist.get_world_size() // expert_tensor_parallel,
        "expert_tensor_parallel_size": expert_tensor_parallel,
    }
    dispatchers = (
        {"moe_token_dispatcher_type": "alltoall"},
        {"moe_token_dispatcher_type": "flex", **flex},
    )
    parallel_state.initialize_model_parallel(**sizes)
    try:
        with (
            # Compiling Megatron's small fused functions would take far longer than the test.
            torch.compiler.set_stance("force_eager"),
            without_a_gpu() if device == "cpu" else contextlib.nullcontext(),
            with_uneven_collectives() if expert_tensor_parallel > 1 else contextlib.nullcontext(),
        ):
            expected, actual = (
                two_micro_batches(
                    build_layers(device, **sizes, **shared, **dispatcher), device, tokens
                )
                for dispatcher in dispatchers
            )
        assert fused_a2a._hybrid_ep_buffer or fused_a2a._buffer
    finally:
        fused_a2a.reset_hybrid_ep_buffer()
        fused_a2a._buffer = None
        parallel_state.destroy_model_parallel()
    return {
        name: ((actual[name].float() - value).norm() / value.float().norm().clamp(min=1e-20)).item()
        for name, value in expected.items()
    }
