"""The flags of the update."""

from dataclasses import dataclass

from megatron_ext.config.flag import of_run


@dataclass(frozen=True)
class Optimizer:
    optimizer: str = of_run(
        "adam",
        "adam is AdamW. muon, dist_muon and a plugin's rule update the blocks' matrices, and AdamW the rest.",
        choices=("adam", "muon", "dist_muon"),
    )
    adam_beta1: float = of_run(0.9, "Decay rate of Adam's first moment.", below=1)
    adam_beta2: float = of_run(0.999, "Decay rate of Adam's second moment.", below=1)
    adam_eps: float = of_run(1e-8, "Adam's epsilon.", least=1e-30)
    weight_decay: float = of_run(0.01, "Weight decay. Biases and norms never decay.")
    no_embedding_weight_decay: bool = of_run(
        False, "Leave the embeddings, and so a tied output layer, out of the decay."
    )
    clip_grad: float = of_run(1.0, "Clip the gradient to this norm; 0 turns clipping off.", negative_is_zero=True)
    use_precision_aware_optimizer: bool = of_run(False, "Allow Adam's moments to be stored in bf16.")
    exp_avg_dtype: str = of_run("fp32", "The type in which the first moment is stored.", choices=("fp32", "bf16"))
    exp_avg_sq_dtype: str = of_run("fp32", "The type in which the second moment is stored.", choices=("fp32", "bf16"))
    muon_momentum: float = of_run(0.9, "Decay rate of Muon's momentum.", below=1)
    muon_use_nesterov: bool = of_run(False, "Use Nesterov's form of the momentum.")
    muon_no_split_qkv: bool = of_run(False, "Orthogonalize queries, keys and values as one matrix.")
    muon_scale_mode: str = of_run(
        "spectral",
        "Scale each update by sqrt(max(rows, columns)), sqrt(rows / columns), or sqrt(max(1, rows / columns)).",
        choices=("spectral", "unit_rms_norm", "shape_scaling"),
    )
    muon_extra_scale_factor: float = of_run(
        1.0, "Also scale each update by this. With 0.2 and spectral, AdamW's learning rate suits Muon."
    )
    muon_coefficient_type: str = of_run(
        "quintic",
        "The coefficients of the Newton-Schulz iterations. simple has those of torch.optim.Muon.",
        choices=("simple", "quintic", "polar_express", "aol"),
    )
    muon_num_ns_steps: int = of_run(5, "Number of Newton-Schulz iterations.", below=100)
    muon_fp32_matmul_prec: str = of_run(
        "",
        "Iterate in bf16 (low, medium) or in fp32 (high, highest). By default only an fp32 run uses fp32.",
        choices=("low", "medium", "high", "highest"),
    )
    muon_tp_mode: str = of_run(
        "duplicated",
        "Accepted for Megatron-LM's scripts. Matrices are always orthogonalized whole.",
        choices=("blockwise", "duplicated", "distributed", "auto", "layer_sharded"),
    )
    qk_clip: bool = of_run(False, "After each update, shrink the queries and keys of heads whose logits are too large.")
    qk_clip_threshold: float = of_run(100.0, "The largest attention logit that --qk-clip allows.", least=1e-30)
    qk_clip_alpha: float = of_run(0.5, "The queries' share of --qk-clip's factor, as a power. The keys take the rest.")

    @property
    def rule(self) -> str:
        """That of the blocks' matrices."""
        return {"adam": "adamw", "muon": "muon", "dist_muon": "muon"}.get(self.optimizer, "plugin")

    @property
    def muon(self) -> bool:
        return self.rule == "muon"

    def has_the_state_of(self, other: "Optimizer") -> bool:
        return self.optimizer == other.optimizer or (self.muon and other.muon)
