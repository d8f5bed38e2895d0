"""One chunk of the pipeline: megatron-core's `GPTModel` with our layers and head."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.feed_forward.activations import activation_of
from megatron_ext.architecture.terms import loss_terms
from megatron_ext.config.schema import Config, Parallel
from megatron_ext.model import accumulation, te
from megatron_ext.backends.local.attention import Mask, Rope
from megatron_ext.nn.feed_forward.balance import Balance
from megatron_ext.parallel.context import context_of
from megatron_ext.nn.head import Head
from megatron_ext.nn.inputs import Microbatch
from megatron_ext.model.layer import Layer, layer_spec
from megatron_ext.backends.local.linear import Linear
from megatron_ext.backends.local.norm import Norm
from megatron_ext.nn.rope import tables
from megatron_ext.model.tally import Tally
from megatron_ext.runtime import device as devices


def core_config(config: Config, on_gpu: bool) -> TransformerConfig:
    model, parallel, dtype = config.model, config.parallel, devices.DTYPES[config.precision.name]
    return TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_hidden_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_query_groups,
        kv_channels=model.kv_channels,
        normalization=model.normalization,
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.apply_layernorm_1p,
        qk_layernorm=model.qk_layernorm,
        gated_linear_unit=activation_of(model, config.plugins).gated,
        add_bias_linear=not model.disable_bias_linear,
        add_qkv_bias=model.add_qkv_bias,
        attention_dropout=model.attention_dropout,
        hidden_dropout=model.hidden_dropout,
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        num_layers_in_first_pipeline_stage=parallel.decoder_first_pipeline_num_layers or None,
        num_layers_in_last_pipeline_stage=parallel.decoder_last_pipeline_num_layers or None,
        account_for_embedding_in_pipeline_split=parallel.account_for_embedding_in_pipeline_split,
        account_for_loss_in_pipeline_split=parallel.account_for_loss_in_pipeline_split,
        sequence_parallel=parallel.sequence_parallel,
        # gloo has no batched sends.
        batch_p2p_comm=on_gpu and _batches_p2p(parallel),
        overlap_p2p_comm=parallel.overlaps_p2p,
        # Gradients are plain sums until the update divides them by the global batch's tokens.
        calculate_per_token_loss=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=config.precision.bf16,
        fp16=config.precision.fp16,
        deterministic_mode=config.kernels.deterministic_mode,
        perform_initialization=False,
        # With this, megatron-core names no device, and our layers can be built on the meta device.
        use_cpu_initialization=not config.kernels.te,
        **(te.core_settings(config) if config.kernels.te else {}),
    )


def _batches_p2p(parallel: Parallel) -> bool:
    """Batched sends stop the host each time, so they are only a way out of a hang.

    Two interleaved stages cannot use them: each has one peer for both directions, and would mix the two tensors up.
    """
    return parallel.no_overlap_p2p_communication and not (parallel.pp == 2 and parallel.vpp > 1)


def build_chunks(config: Config, device: torch.device, tally: Tally) -> list["GPT"]:
    """This rank's chunks. Their weights have shapes but no storage yet, except under Transformer Engine."""
    core = core_config(config, devices.is_gpu(device))
    stages = range(config.parallel.vpp) if config.parallel.vpp > 1 else [None]
    with torch.device(device if config.kernels.te else "meta"):
        chunks = [GPT(config, core, stage, device, tally) for stage in stages]
    return [chunk.to(core.params_dtype) for chunk in chunks]


def compiles(config: Config, device: torch.device) -> bool:
    """Whether each block is compiled whole."""
    return not config.kernels.te and config.kernels.compiles(devices.is_gpu(device))


class GPT(GPTModel):
    def __init__(
        self, run: Config, core: TransformerConfig, stage: int | None, device: torch.device, tally: Tally
    ) -> None:
        model, on_gpu = run.model, devices.is_gpu(device)
        if run.kernels.te:
            spec = te.layer_spec(run)
        else:
            spec = TransformerBlockSubmodules([layer_spec(run, on_gpu)] * get_num_layers_to_build(core, stage), Norm)
        super().__init__(
            core,
            spec,
            run.padded_vocab,
            model.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none" if model.multi_latent_attention else model.position_embedding_type,
            rotary_percent=model.rotary_percent,
            rotary_base=model.rotary_base,
            rope_scaling=model.use_rope_scaling,
            rope_scaling_factor=model.rope_scaling_factor,
            seq_len_interpolation_factor=model.rotary_seq_len_interpolation_factor,
            vp_stage=stage,
        )
        self.architecture, self.device = architecture_of(run), device
        self.run = run
        self.uses_embedding_as_head = model.tied and self.pre_process and self.post_process
        if self.post_process:
            self.output_layer = Head(
                model.hidden_size,
                run.padded_vocab,
                run.vocab,
                on_gpu,
                loss_terms(run),
                tally,
                config=core,
                init_method=core.init_method,
                skip_weight_param_allocation=self.uses_embedding_as_head,
            )
        self.attentions = [] if run.kernels.te else [layer.block.attention for layer in self.decoder.layers]
        self.context = context_of(run)
        self.tables = {
            rope: [self._own_rows(table).to(device) for table in tables(rope, model.seq_length)]
            for rope in {attention.rope for attention in self.attentions}
            if rope
        }
        # By window, for samples without document boundaries.
        self._masks: dict[int | None, Mask] = {}
        # The trainer's, if the model has experts.
        self.balance: Any = None
        if compiles(run, device):
            # Each kind of block is compiled twice: for training and for evaluation.
            limits: Any = torch._dynamo.config
            limits.recompile_limit = max(limits.recompile_limit, 8 * len(self.architecture.kinds))
            if run.parallel.ep > 1:  # the rows that a rank's experts get differ from call to call
                limits.capture_dynamic_output_shape_ops = True
            for layer in self.decoder.layers:
                layer.forward = torch.compile(layer.forward, dynamic=False)
        if self.post_process and run.kernels.compiles(on_gpu):
            self.output_layer.compile_kernels()

    def _own_rows(self, table: Tensor) -> Tensor:
        """Where positions are counted by document, a token may need any row."""
        runs = self.context.runs
        return table if self.run.data.reset_position_ids else torch.cat([table[run.start : run.stop] for run in runs])

    def _set_attention_backend(self) -> None:
        """Leave the NVTE_*_ATTN variables to the user. megatron-core would refuse any that turns a kernel off."""

    def setup_embeddings_and_output_layer(self) -> None:
        """Nothing to send between the stages: both copies of a tied embedding are drawn from one name."""

    def accumulate_gradients(self) -> None:
        """From now on, the matmul that gives a weight's gradient adds it to the weight's `main_grad`."""
        for parameter in self.parameters():
            accumulation.register(parameter, parameter.main_grad)
        for module in self.modules():
            if isinstance(module, Linear | Head):
                module.accumulate()
            elif hasattr(module, "fuse_wgrad_accumulation"):
                # Transformer Engine's. megatron-core's own switch for it asks for apex.
                module.fuse_wgrad_accumulation = True

    def train(self, mode: bool = True) -> "GPT":
        if self.run.kernels.te:  # as with our own layers, evaluation leaves FP8 out
            self.config.fp8 = (mode and self.run.precision.fp8_format) or None
        return super().train(mode)

    def units(self) -> list[nn.Module]:
        """The parts that are called one after another, and whose weights can be gathered one after another."""
        first = [self.embedding] if self.pre_process else []
        last = [self.decoder.final_layernorm, self.output_layer] if self.post_process else []
        return [*first, *self.decoder.layers, *last]

    def forward(self, batch: Microbatch, scale: float | None, timer: Callable[..., Any] | None = None) -> Tensor:
        """Hidden states for the next stage or, on the last, what `Head` makes of them."""
        with timer("layers", len(self.decoder.layers)) if timer else nullcontext():
            hidden, labels, mask = (self._te_body if self.run.kernels.te else self._body)(batch)
        if not self.post_process:
            return hidden
        tied = self.embedding.word_embeddings.weight if self.uses_embedding_as_head else None
        output = self.output_layer(hidden, tied, labels, mask, scale)
        return output.transpose(1, 2) if scale is None and self.run.kernels.te else output

    def _body(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.decoder.input_tensor
        if self.pre_process:
            hidden = self._embed(batch.tokens.view(1, -1), batch.positions.view(1, -1))
            # Its middle axis has the stride of a transposition, for which the first layer would be compiled apart.
            hidden = hidden.view(-1).view(hidden.shape)
        elif not self.decoder.layers:
            hidden = hidden.clone()
        elif not torch.is_grad_enabled():
            # What the pipeline receives always asks for a gradient, for which the first layer would be compiled apart.
            hidden = hidden.detach()
        through = partial(_through, *self._positions(batch), self.balance)
        reports: dict[int, Tensor] = {}
        for layers, recompute in self._groups():
            run = partial(checkpoint, through, use_reentrant=False) if recompute else through
            hidden, more = run(layers, hidden)
            reports |= more
        if reports and self.training:
            self.balance.add(reports)
        return self.decoder.final_layernorm(hidden) if self.post_process else hidden, batch.labels, batch.loss_mask

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden, scale = self.embedding(tokens, positions), self.architecture.embedding_scale
        return hidden if scale == 1 else hidden * scale

    def _positions(self, batch: Any) -> tuple[dict[Any, Rope], dict[int | None, Mask]]:
        """The tables for each RoPE that a layer here has, and the mask for each window."""
        resets = self.run.data.reset_position_ids
        ropes: dict[Any, Rope] = {
            rope: (cos[batch.positions], sin[batch.positions]) if resets else (cos, sin)
            for rope, (cos, sin) in self.tables.items()
        }
        masks = self._masks if batch.documents is None else {}
        for window in {attention.window for attention in self.attentions} - masks.keys():
            masks[window] = self.context.mask(batch.documents, window, self.device)
        return ropes, masks

    def _groups(self) -> list[tuple[list[Layer], bool]]:
        """The layers in groups, and whether each group keeps only its input."""
        memory, layers = self.run.memory, list(self.decoder.layers)
        size = memory.recompute_num_layers
        if memory.recompute_granularity != "full" or not self.training:
            return [(layers, False)]
        if memory.recompute_method == "block":
            return [([layer], index < size) for index, layer in enumerate(layers)]
        return [(layers[start : start + size], True) for start in range(0, len(layers), size)]

    def _te_body(self, batch: Any) -> tuple[Tensor, Any, Any]:
        """megatron-core's own decoder, which wants [tokens, samples, hidden]."""
        model, hidden = self.run.model, None
        if self.pre_process:
            hidden = self._embed(batch.tokens, batch.positions)
        else:
            received = self.decoder.input_tensor
            self.decoder.set_input_tensor(received.view(-1, self.run.batch.micro_batch_size, model.hidden_size))
        rope = self.rotary_pos_emb(model.seq_length) if model.rope else None
        hidden = self.decoder(hidden, None, rotary_pos_emb=rope).reshape(-1, 1, model.hidden_size)
        return (hidden, batch.labels.T, batch.loss_mask.T) if self.post_process else (hidden, None, None)


def _through(
    ropes: dict[Any, Rope], masks: dict[int | None, Mask], balance: Balance, layers: list[Layer], hidden: Tensor
) -> tuple[Tensor, dict[int, Tensor]]:
    """The routers' reports are returned, not recorded, since recomputation runs this twice."""
    reports = {}
    for layer in layers:
        attention, number = layer.block.attention, layer.layer_number - 1
        inputs = (hidden, ropes.get(attention.rope), masks[attention.window])
        if layer.block.experts:
            hidden, reports[number] = layer.mlp.experts(layer, *inputs, balance.state_of(number))
        else:
            hidden = layer(*inputs)
    return hidden, reports
