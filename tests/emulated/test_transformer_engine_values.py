"""Transformer Engine's own modules on the emulated GPU, against plain PyTorch on the host."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import bfloat16, float16, float32
from transformer_engine.common.recipe import Float8BlockScaling, Float8CurrentScaling, Format

from megatron_ext.runtime.launcher import launch
from tests.dry_run.trace import Trace
from tests.processes import Process

RECIPES = {
    "hybrid": Float8CurrentScaling(fp8_format=Format.HYBRID),
    "e4m3": Float8CurrentScaling(fp8_format=Format.E4M3),
    "blockwise": Float8BlockScaling(),
}


@pytest.fixture(autouse=True)
def seed_and_fuse(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")


def draw(dtype, *shape):
    """In fp32, and exact in `dtype`."""
    return torch.randn(shape).to(dtype).float()


def leaf(x, dtype):
    return x.to("cuda", dtype).requires_grad_()


def assert_close(ours, expected, dtype):
    """Up to a few roundings to `dtype`, or the order of a sum in fp32."""
    error = (ours.detach().cpu().float().view(expected.shape) - expected).norm()
    assert error <= max(torch.finfo(dtype).eps, 1e-6) * expected.norm()


def in_fp8(recipe):
    return te.autocast(enabled=bool(recipe), recipe=RECIPES.get(recipe))


def rounded(x, recipe, is_gradient=False, height=1):
    """As a matmul that sums along the rows of `x` sees it."""
    if not recipe or not x.numel():
        return x
    dtype = torch.float8_e5m2 if recipe == "hybrid" and is_gradient else torch.float8_e4m3fn

    def round_block(block):
        scale = torch.tensor(torch.finfo(dtype).max) / block.abs().max()
        scale = 2 ** scale.log2().floor() if recipe == "blockwise" else scale
        return (block * scale).to(dtype).float() / scale

    if recipe != "blockwise":
        return round_block(x)
    return torch.cat([torch.cat([round_block(block) for block in rows.split(128, 1)], 1) for rows in x.split(height)])


def products(x, weight, grad, recipe):
    """A linear layer's output, and the gradients of its input and its weight."""
    weight = rounded(weight, recipe, height=128)
    of_weight = rounded(grad.T, recipe, is_gradient=True) @ rounded(x.T, recipe).T
    return rounded(x, recipe) @ weight.T, rounded(grad, recipe, is_gradient=True) @ weight, of_weight


def check_linear(dtype, recipe, main_dtype, has_bias, caches):
    """Two steps of two microbatches. The weight changes between the steps, which its FP8 copy must follow."""
    layer = te.Linear(160, 48, bias=has_bias, params_dtype=dtype, fuse_wgrad_accumulation=bool(main_dtype))
    for _ in range(2):
        weight, bias, of_weight, of_bias = draw(dtype, 48, 160), draw(dtype, 48) * has_bias, 0, 0
        layer.load_state_dict({"weight": weight} | ({"bias": bias} if has_bias else {}), strict=False)
        layer.zero_grad()
        # The first microbatch overwrites it, where the layer is told which that is.
        layer.weight.main_grad = torch.full((48, 160), float(caches), dtype=main_dtype, device="cuda")
        for is_first in (True, False):
            x, grad = draw(dtype, 32, 160), draw(dtype, 32, 48)
            with in_fp8(recipe):
                output = layer((ours := leaf(x, dtype)).view(2, 16, -1), is_first if caches else None)
            output.backward(grad.to(output).view_as(output))
            expected = products(x, weight, grad, recipe)
            assert_close(output, expected[0] + bias, dtype)
            assert_close(ours.grad, expected[1], dtype)
            of_weight, of_bias = of_weight + expected[2], of_bias + grad.sum(0)
        assert_close(layer.weight.main_grad if main_dtype else layer.weight.grad, of_weight, main_dtype or dtype)
        if has_bias:
            assert_close(layer.bias.grad, of_bias, dtype)


@pytest.mark.parametrize(
    "case",
    [
        (float32, None, float32, True, True),
        (float16, None, None, True, False),
        (bfloat16, "hybrid", float32, True, True),
        (bfloat16, "e4m3", bfloat16, False, False),
        (bfloat16, "blockwise", float32, True, True),
    ],
    ids=str,
)
def test_linear(case):
    Process(lambda: check_linear(*case)).wait()


def check_parallel_linear(rank, mode, splits_tokens, dtype, recipe):
    x, weight, grad = draw(dtype, 256, 256), draw(dtype, 256, 256), draw(dtype, 256, 256)
    # Each rank's channels hold the largest value, so they get the whole's scale. Of the tokens, only rank 0's do.
    x[0, 0] = x[0, 128] = grad[0, 0] = grad[0, 128] = 8
    weight[0, 0] = weight[128, 128] = 8
    tokens, weights = 0 if splits_tokens else None, int(mode == "row")
    inputs, outputs = (tokens, 1) if mode == "column" else (1, tokens)

    def own(whole, axis):
        return whole if axis is None else whole.chunk(2, axis)[rank].contiguous()

    options = {"parallel_mode": mode, "sequence_parallel": splits_tokens, "tp_group": dist.group.WORLD}
    layer = te.Linear(256, 256, bias=False, params_dtype=dtype, **options)
    layer.weight.detach().copy_(own(weight, weights))
    with in_fp8(recipe):
        output = layer(ours := leaf(own(x, inputs), dtype))
    output.backward(own(grad, outputs).to(output))
    results = output, ours.grad, layer.weight.grad
    for result, whole, axis in zip(results, products(x, weight, grad, recipe), (outputs, inputs, weights), strict=True):
        assert_close(result, own(whole, axis), dtype)


def test_linear_on_two_ranks(tmp_path):
    def work(ranks):
        torch.cuda.set_device(ranks.rank)
        dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=ranks.rank, world_size=2)
        torch.manual_seed(0)
        for mode in ("column", "row"):
            for splits_tokens, recipe in ((False, None), (True, "hybrid"), (True, "blockwise")):
                check_parallel_linear(ranks.rank, mode, splits_tokens, bfloat16, recipe)
        return 0

    Process(lambda: launch(2, work, fork=True)).wait()


def check_grouped_linear(dtype, recipe, sizes):
    x, weights, grad = draw(dtype, sum(sizes), 160), draw(dtype, len(sizes), 48, 160), draw(dtype, sum(sizes), 48)
    layer = te.GroupedLinear(len(sizes), 160, 48, bias=False, params_dtype=dtype)
    our_x, our_weights = leaf(x, dtype), leaf(weights, dtype)
    views = {f"weight{number}": view for number, view in enumerate(our_weights.unbind())}
    with in_fp8(recipe):
        output = torch.func.functional_call(layer, views, (our_x, sizes))
    output.backward(grad.to(output))
    groups = [products(*group, recipe) for group in zip(x.split(sizes), weights, grad.split(sizes), strict=True)]
    for result, parts in zip((output, our_x.grad, our_weights.grad), zip(*groups, strict=True), strict=True):
        assert_close(result, torch.cat(parts), dtype)


@pytest.mark.parametrize(("dtype", "recipe"), [(float32, None), (bfloat16, "hybrid"), (bfloat16, "blockwise")], ids=str)
def test_grouped_linear(dtype, recipe):
    def check():
        check_grouped_linear(dtype, recipe, [16, 0, 144, 0] if recipe else [3, 0, 7, 0])
        check_grouped_linear(dtype, recipe, [0, 0])

    Process(check).wait()


def check_norm(centers, adds_one, dtype, recipe, shape):
    x, grad, weight, bias = (draw(dtype, *size).requires_grad_() for size in (shape, shape, shape[-1:], shape[-1:]))
    layer = (te.LayerNorm if centers else te.RMSNorm)(shape[-1], eps=0.1, zero_centered_gamma=adds_one, dtype=dtype)
    layer.load_state_dict({"weight": weight} | ({"bias": bias} if centers else {}), strict=False)
    with in_fp8(recipe):
        output = layer(ours := leaf(x.detach(), dtype))
    output.backward(grad.to(output))
    gain = weight + adds_one
    expected = F.layer_norm(x, shape[-1:], gain, bias, 0.1) if centers else F.rms_norm(x, shape[-1:], gain, 0.1)
    expected.backward(grad)
    assert_close(output, expected, dtype)
    for our, their in zip((ours, *layer.parameters()), (x, weight, bias)[: 2 + centers], strict=True):
        assert_close(our.grad, their.grad, dtype)


@pytest.mark.parametrize("centers", [True, False], ids=["LayerNorm", "RMSNorm"])
def test_norm(centers):
    def check():
        check_norm(centers, False, float32, None, (2, 5, 64))
        check_norm(centers, True, bfloat16, "hybrid", (2, 5, 3, 32))

    Process(check).wait()


def check_attention(dtype, mask, window, groups=2):
    """The queries, keys and values are views of one projection."""
    projection = draw(dtype, 2, 24, 4 + 2 * groups, 16).requires_grad_()
    ours, form, options, queries = leaf(projection.detach(), dtype), "bshd", {}, slice(None)
    distances = torch.arange(24)[:, None] - torch.arange(24)
    sees = ((distances >= 0) & (distances <= (window or 24))).expand(2, 1, 24, 24)
    inputs = ours.split([4, groups, groups], 2)
    if mask == "causal_bottom_right":
        queries = slice(16, None)
        inputs = inputs[0][:, queries], *inputs[1:]
    if mask == "padding_causal":
        starts = torch.tensor([0, 5, 5, 24, 25, 48], dtype=torch.int32)
        documents = torch.bucketize(torch.arange(48), starts, right=True).view(2, 1, 24)
        sees = sees & (documents[..., None] == documents[..., None, :])
        form, inputs = "thd", [x.flatten(0, 1) for x in inputs]
        options = {
            "cu_seqlens_q": starts.cuda(),
            "cu_seqlens_kv": starts.cuda(),
            "max_seqlen_q": 24,
            "max_seqlen_kv": 24,
        }
    layer = te.DotProductAttention(4, 16, groups, qkv_format=form, attn_mask_type=mask, softmax_scale=0.3)
    output = layer(*inputs, window_size=(window or -1, 0), **options)
    theirs = projection.transpose(1, 2).split([4, groups, groups], 1)
    expected = F.scaled_dot_product_attention(*theirs, sees, scale=0.3, enable_gqa=True).transpose(1, 2)[:, queries]
    expected.backward(grad := draw(dtype, *expected.shape))
    output.backward(grad.to(output).view_as(output))
    assert_close(output, expected, dtype)
    assert_close(ours.grad, projection.grad, dtype)
    with torch.no_grad():
        assert torch.equal(layer.eval()(*inputs, window_size=(window or -1, 0), **options), output)


@pytest.mark.parametrize("mask", ["causal", "causal_bottom_right", "padding_causal"])
def test_attention(mask):
    def check():
        check_attention(bfloat16, mask, window=None, groups=4)
        check_attention(float16, mask, window=6)

    Process(check).wait()


def attend_to_documents(query, key, value, dropout=0.0, **lengths):
    starts = torch.arange(0, 33, 16, dtype=torch.int32, device="cuda")
    layer = te.DotProductAttention(2, 16, attention_dropout=dropout, qkv_format="thd", attn_mask_type="padding_causal")
    return layer(query, key, value, cu_seqlens_q=starts, cu_seqlens_kv=starts, **lengths).view(value.shape)


def test_attention_drops_the_same_weights_in_both_passes_and_by_the_generators_state():
    def check():
        # With such values, the output is the attention's weights.
        query, value = torch.zeros(32, 2, 16).to("cuda", float16), leaf(torch.eye(16)[:, None].repeat(2, 2, 1), float16)
        state = torch.cuda.get_rng_state()
        first, second = (attend_to_documents(query, query, value, 0.5) for _ in range(2))
        torch.cuda.set_rng_state(state)
        assert torch.equal(first, attend_to_documents(query, query, value, 0.5)) and not torch.equal(first, second)
        assert not torch.equal(first[:16], first[16:]) and first[15].unique().tolist() == [0, 2 / 16]
        first.sum().backward()
        assert_close(value.grad[..., 0], first.detach().cpu().float().view(2, 16, 2, 16).sum(1).mT, float16)

    Process(check).wait()


@pytest.mark.parametrize(("longest", "waits"), [(16, 0), (None, 2)])
def test_the_host_waits_to_learn_the_longest_document(longest, waits, tmp_path, monkeypatch):
    def attend():
        inputs = [torch.ones(32, 2, 16, dtype=bfloat16, device="cuda", requires_grad=True) for _ in range(3)]
        monkeypatch.setenv("NULL_DEVICE_TRACE", str(tmp_path / "trace"))
        attend_to_documents(*inputs, max_seqlen_q=longest, max_seqlen_kv=longest).sum().backward()

    Process(attend).wait()
    assert Trace.read(tmp_path / "trace").host_waits == waits


@pytest.mark.parametrize(
    ("dtype", "width", "longest", "message"),
    [
        (float32, 16, 16, "No dot product attention backend is available"),
        (bfloat16, 32, 16, "fused_attn_fwd would misread a tensor with the strides (64, 32, 1) as THD"),
        (bfloat16, 16, 8, "has the cu_seqlens [0, 16, 32] for 32 tokens and a max_seqlen of 8"),
    ],
    ids=["no kernel", "strides", "max_seqlen"],
)
def test_attention_that_a_gpu_would_refuse_or_get_wrong_ends_the_run(dtype, width, longest, message):
    def attend():
        query, key, value = (torch.ones(32, 2, one, dtype=dtype, device="cuda") for one in (width, 16, 16))
        attend_to_documents(query[..., :16], key, value, max_seqlen_q=longest, max_seqlen_kv=longest)

    assert message in Process(attend).wait(status=1).output
