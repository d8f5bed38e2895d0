"""The one table between Hugging Face's tensors and ours. It yields views, so it serves both directions."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megatron_ext.config.schema import Model
from megatron_ext.config.sizes import EMBEDDING, LAYERS, OUTPUT, tensor_shapes
from megatron_ext.pieces import Piece

# Their module, ours, and which of our rows theirs are. A bias follows its weight.
_GPT2 = (
    ("ln_1.", "self_attention.linear_qkv.layer_norm_", ""),
    ("attn.c_attn.", "self_attention.linear_qkv.", "qkv"),
    ("attn.c_proj.", "self_attention.linear_proj.", ""),
    ("ln_2.", "mlp.linear_fc1.layer_norm_", ""),
    ("mlp.c_fc.", "mlp.linear_fc1.", ""),
    ("mlp.c_proj.", "mlp.linear_fc2.", ""),
)
_LLAMA = (
    ("input_layernorm.", "self_attention.linear_qkv.layer_norm_", ""),
    ("self_attn.q_proj.", "self_attention.linear_qkv.", "q"),
    ("self_attn.k_proj.", "self_attention.linear_qkv.", "k"),
    ("self_attn.v_proj.", "self_attention.linear_qkv.", "v"),
    ("self_attn.o_proj.", "self_attention.linear_proj.", ""),
    ("self_attn.q_norm.", "self_attention.q_layernorm.", ""),
    ("self_attn.k_norm.", "self_attention.k_layernorm.", ""),
    ("post_attention_layernorm.", "mlp.linear_fc1.layer_norm_", ""),
    ("mlp.gate_proj.", "mlp.linear_fc1.", "gate"),
    ("mlp.up_proj.", "mlp.linear_fc1.", "up"),
    ("mlp.down_proj.", "mlp.linear_fc2.", ""),
)
_GPT2_ENDS = (
    ("transformer.wte.weight", EMBEDDING),
    ("transformer.wpe.weight", "embedding.position_embeddings.weight"),
    ("transformer.ln_f.weight", "decoder.final_layernorm.weight"),
    ("transformer.ln_f.bias", "decoder.final_layernorm.bias"),
    ("lm_head.weight", OUTPUT),
)
_LLAMA_ENDS = (
    ("model.embed_tokens.weight", EMBEDDING),
    ("model.norm.weight", "decoder.final_layernorm.weight"),
    ("lm_head.weight", OUTPUT),
)


@dataclass(frozen=True)
class Link:
    name: str
    key: str
    global_shape: tuple[int, ...]
    layer: tuple[int, ...]
    # Our rows, in their order.
    rows: list[range]
    # GPT-2 stores its layers' matrices as [in, out].
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(map(len, self.rows)), *self.global_shape[len(self.layer) + 1 :])
        return shape[::-1] if self.transposed else shape

    @property
    def is_gain(self) -> bool:
        return len(self.shape) == 1 and self.key.endswith("weight")

    def pieces(self, theirs: Tensor) -> Iterator[Piece]:
        parts = (theirs.T if self.transposed else theirs).split([len(rows) for rows in self.rows])
        for rows, part in zip(self.rows, parts, strict=True):
            offset = (*self.layer, rows.start, *[0] * (part.dim() - 1))
            yield Piece(self.key, self.global_shape, offset, part[None] if self.layer else part)


def _rows(part: str, model: Model, total: int) -> list[range]:
    if part in ("", "gate", "up"):
        return [{"": range(total), "gate": range(total // 2), "up": range(total // 2, total)}[part]]
    # Ours run group by group: the group's queries, its key, its value.
    stride, head = total // model.num_query_groups, model.kv_channels
    within = {"q": (0, stride - 2 * head), "k": (stride - 2 * head, stride - head), "v": (stride - head, stride)}
    return [range(start + within[x][0], start + within[x][1]) for x in part for start in range(0, total, stride)]


def links(model: Model, vocab: int) -> Iterator[Link]:
    """Every tensor of the Hugging Face model that equals `model`."""
    shapes, gpt2 = tensor_shapes(model, vocab), not model.swiglu
    for name, key in _GPT2_ENDS if gpt2 else _LLAMA_ENDS:
        if key in shapes:
            yield Link(name, key, shapes[key], (), [range(shapes[key][0])])
    for layer in range(model.num_layers):
        prefix = f"transformer.h.{layer}." if gpt2 else f"model.layers.{layer}."
        for theirs, ours, part in _GPT2 if gpt2 else _LLAMA:
            for ending in ("weight", "bias"):
                if shape := shapes.get(key := LAYERS + ours + ending):
                    rows, transposed = _rows(part, model, shape[1]), gpt2 and len(shape) == 3
                    yield Link(prefix + theirs + ending, key, shape, (layer,), rows, transposed)
