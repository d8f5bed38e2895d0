"""The flags that say how a step is computed: its precision, layout, memory and kernels."""

from dataclasses import dataclass

from megatron_ext.config.backends import BACKENDS, Traits
from megatron_ext.config.flag import of_run, of_start
from megatron_ext.config.grid import Grid


@dataclass(frozen=True)
class Precision:
    bf16: bool = of_run(False, "Compute in bfloat16 over fp32 master weights.", replaces=("fp16",))
    fp16: bool = of_run(False, "Compute in float16 over fp32 master weights, with loss scaling.", replaces=("bf16",))
    loss_scale: float | None = of_run(None, "A fixed fp16 loss scale, in place of the dynamic one.", least=1e-30)
    initial_loss_scale: float = of_run(2.0**32, "Initial value of the dynamic loss scale.", least=1e-30)
    min_loss_scale: float = of_run(1.0, "Lowest value of the dynamic loss scale.", least=1e-30)
    loss_scale_window: int = of_run(1000, "Iterations without overflow after which the scale doubles.")
    hysteresis: int = of_run(2, "Number of overflows after which the loss scale halves.")
    accumulate_allreduce_grads_in_fp32: bool = of_run(
        False, "Sum gradients in fp32. This is already the default.", replaces=("grad_reduce_in_bf16",)
    )
    grad_reduce_in_bf16: bool = of_run(
        False, "Sum gradients in bf16, to halve their traffic.", replaces=("accumulate_allreduce_grads_in_fp32",)
    )
    calculate_per_token_loss: bool = of_run(
        False, "Average the loss over the global batch's tokens. This is always on."
    )
    fp8_format: str = of_run(
        "",
        "Run the blocks' matmuls in FP8. e4m3 uses E4M3 throughout, and hybrid E5M2 for gradients where a kernel can.",
        choices=("e4m3", "hybrid"),
    )
    fp8_recipe: str = of_run(
        "delayed",
        "How FP8 tensors are scaled. delayed runs as tensorwise.",
        choices=("delayed", "tensorwise", "blockwise", "mxfp8"),
    )
    no_fp8_experts: bool = of_run(False, "Keep the routed experts' matmuls in bf16.")

    @property
    def fp8_experts(self) -> bool:
        return bool(self.fp8_format) and not self.no_fp8_experts

    @property
    def fp8_scaling(self) -> str:
        """Delayed scaling keeps a history, so a resumed run would differ. Tensorwise measures each tensor afresh."""
        return "tensorwise" if self.fp8_recipe == "delayed" else self.fp8_recipe

    @property
    def name(self) -> str:
        return "bf16" if self.bf16 else "fp16" if self.fp16 else "fp32"


@dataclass(frozen=True)
class Parallel:
    nproc: int = of_start(0, "Start this many ranks on this machine.", below=257)
    distributed_backend: str = of_start(
        "",
        "gloo trains on CPUs even where there is a GPU. nccl uses the GPUs if there are any.",
        choices=("nccl", "gloo"),
    )
    auto_parallel: bool = of_start(
        False, "Take the planner's best layout for the ranks at hand, keeping the flags given."
    )
    tensor_model_parallel_size: int = of_start(
        1, "Tensor parallelism (TP): the number of ranks that each layer is split over."
    )
    sequence_parallel: bool = of_start(False, "Split norms, dropout and the residual stream over the TP ranks too.")
    tp_comm_overlap: bool = of_start(False, "Run sequence parallelism's transfers in pieces, beside their matmuls.")
    pipeline_model_parallel_size: int = of_start(
        1, "Pipeline parallelism (PP): the number of stages that the layers are split over."
    )
    num_virtual_stages_per_pipeline_rank: int = of_start(
        1, "Interleave the pipeline, with this many chunks on each rank (VPP)."
    )
    num_layers_per_virtual_pipeline_stage: int = of_start(0, "Interleave the pipeline, in chunks of this many layers.")
    decoder_first_pipeline_num_layers: int = of_start(0, "Layers on the first stage, where it differs from the rest.")
    decoder_last_pipeline_num_layers: int = of_start(0, "Layers on the last stage, where it differs from the rest.")
    account_for_embedding_in_pipeline_split: bool = of_start(False, "Count the embedding as a layer when splitting.")
    account_for_loss_in_pipeline_split: bool = of_start(False, "Count the loss as a layer when splitting.")
    no_overlap_p2p_communication: bool = of_start(
        False, "Wait for each of the pipeline's sends, and batch them on GPUs. Try it if a pipeline hangs."
    )
    context_parallel_size: int = of_start(
        1, "Context parallelism (CP): the number of ranks that each sample's tokens are split over."
    )
    cp_comm_type: tuple[str, ...] = of_start(
        (),
        "a2a exchanges tokens for heads, and allgather gathers the keys. The default is a2a where the heads divide.",
        choices=("a2a", "allgather", "all_gather", "p2p", "a2a+p2p"),
    )
    expert_model_parallel_size: int = of_start(
        1, "Expert parallelism (EP): the number of ranks that each layer's experts are split over."
    )
    overlap_moe_expert_parallel_comm: bool = of_start(
        False, "Hide EP's transfers behind another microbatch's pass. It needs ZeRO 0 or 1, and VPP in a pipeline."
    )
    use_distributed_optimizer: bool = of_start(False, "Shard the optimizer over the DP ranks: --zero-stage 1.")
    overlap_grad_reduce: bool = of_start(False, "Reduce gradients during the backward pass.")
    overlap_param_gather: bool = of_start(False, "Gather the updated weights during the next forward pass.")
    ddp_bucket_size: int = of_start(
        0, "Number of parameters in each overlapped transfer. The default is 40 million or more."
    )

    @property
    def tp(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def pp(self) -> int:
        return self.pipeline_model_parallel_size

    @property
    def cp(self) -> int:
        return self.context_parallel_size

    @property
    def cp_form(self) -> str:
        """a2a or allgather, if the user asks for it in all layers."""
        asked = {kind.replace("_", "") for kind in self.cp_comm_type}
        return asked.pop() if asked in ({"a2a"}, {"allgather"}) else ""

    @property
    def ep(self) -> int:
        return self.expert_model_parallel_size

    @property
    def vpp(self) -> int:
        return self.num_virtual_stages_per_pipeline_rank

    def slots(self, num_layers: int) -> int:
        """What the pipeline deals out: the layers, and each end that counts as one."""
        ends = (self.account_for_embedding_in_pipeline_split, self.account_for_loss_in_pipeline_split)
        return num_layers + ends.count(True)

    def grid(self, ranks: int) -> Grid:
        return Grid(ranks, tp=self.tp, cp=self.cp, ep=self.ep, pp=self.pp)

    @property
    def overlaps_p2p(self) -> bool:
        """Only the interleaved schedule can send while it computes."""
        return self.vpp > 1 and not self.no_overlap_p2p_communication


@dataclass(frozen=True)
class Memory:
    zero_stage: int = of_start(
        0,
        "Shard over DP. Stage 1 shards the optimizer, 2 also the gradients, and 3 also the weights.",
        choices=(0, 1, 2, 3),
        least=0,
    )
    zero_shard_size: int = of_start(
        0, "At stages 2 and 3, shard within groups of this many DP ranks. By default all ranks form one group."
    )
    cpu_offload: bool = of_start(False, "Keep the sharded state in host memory, and update it there.")
    recompute_activations: bool = of_start(False, "The same as --recompute-granularity selective.")
    recompute_granularity: str = of_start(
        "none",
        "Recompute the cheap parts of each layer (selective), or whole layers (full).",
        choices=("none", "selective", "full"),
    )
    recompute_method: str = of_start(
        "uniform",
        "Under full recomputation, recompute all layers in groups (uniform), or each chunk's first layers (block).",
        choices=("uniform", "block"),
    )
    recompute_num_layers: int = of_start(
        1, "The number of layers in each group (uniform), or recomputed in each chunk (block).", least=0
    )


@dataclass(frozen=True)
class Kernels:
    transformer_impl: str = of_run(
        "local",
        "The backend: our own layers (local), megatron-core's, or Transformer Engine's.",
        choices=tuple(BACKENDS),
    )
    compile: bool | None = of_start(None, "Use torch.compile. By default it is on for a GPU and off for a CPU.")
    deterministic_mode: bool = of_run(False, "Use only kernels that repeat bit for bit.")

    @property
    def backend(self) -> Traits:
        return BACKENDS[self.transformer_impl]

    def compiles(self, on_gpu: bool) -> bool:
        """At least the activation, RoPE and the loss."""
        return on_gpu if self.compile is None else self.compile

    def compiles_blocks(self, on_gpu: bool) -> bool:
        return self.backend.compiles_blocks and self.compiles(on_gpu)
