"""When a flag of Megatron-LM's for a feature that we lack does not ask for that feature."""

from collections.abc import Sequence

# At these values a flag asks for what happens anyway. At any other it is refused.
NEUTRAL_VALUES: dict[str, str | float] = {
    "expert-tensor-parallel-size": 1,
    "tensor-parallel-num-weight-shards": 1,
    "expert-tensor-parallel-num-weight-shards": 1,
    "encoder-pipeline-model-parallel-size": 0,
    "encoder-tensor-model-parallel-size": 0,
    "num-distributed-optimizer-instances": 1,
    "expert-num-distributed-optimizer-instances": 1,
    "cpu-offloading-num-layers": 0,
    "moe-router-dtype": "fp32",
    "moe-dispatch-fwd-dtype": "bf16",
    "moe-combine-bwd-dtype": "bf16",
    "moe-input-jitter-eps": 0,
    "moe-num-hash-layers": 0,
    "main-grads-dtype": "fp32",
    "main-params-dtype": "fp32",
    "weight-decay-incr-style": "constant",
    "rmsnorm-weight-decay-mult": 0,
    "muon-scalar-optimizer": "adam",
    "head-lr-mult": 1,
    "spec": "local",
    "linear-cp-mode": "headwise",
    "hybrid-attention-ratio": 0,
    "hybrid-mlp-ratio": 0,
    "vocab-extra-ids": 0,
    "null-tokenizer-pad-id": -1,
    "error-injection-rate": 0,
    "non-persistent-save-interval": 0,
    "fp8-margin": 0,
}
HYBRID_SPECS = ("mamba_stack_spec", "hybrid_stack_spec")
# Any number below zero turns these off.
_OFF_BELOW_ZERO = ("moe-expert-capacity-factor",)

# Megatron-LM reads each of these only under the flag or the value on its left, which we refuse.
SETTINGS = {
    "--use-megatron-fsdp": """
        data-parallel-sharding-strategy outer-dp-sharding-strategy megatron-fsdp-grad-comm-dtype
        megatron-fsdp-main-grads-dtype megatron-fsdp-main-params-dtype megatron-fsdp-version
        no-megatron-fsdp-padded-shards expert-data-parallel-sharding-strategy expert-outer-dp-sharding-strategy
        hfsdp-param-gather-overlap overlap-outer-communication
        """,
    "--tensor-parallel-num-weight-shards 2": """
        tensor-parallel-num-sequence-shards gtp-remat-nccl-ub gtp-expert-remat-nccl-ub gtp-remat-opt-in-modules
        gtp-remat-reduce-scatter-with-fp32-accumulation
        """,
    "--dynamic-context-parallel": "max-seqlen-per-dp-cp-rank min-dynamic-context-parallel-size",
    "--fine-grained-activation-offloading": """
        offload-modules min-offloaded-tensor-size activation-offload-fraction delta-offload-bytes-across-pp-ranks
        fine-grained-offloading-max-inflight-offloads fine-grained-offloading-buffer-size-gib
        """,
    "--first-last-layers-bf16": "num-layers-at-start-in-bf16 num-layers-at-end-in-bf16",
    "--fp4-format e2m1": "fp4-recipe",
    "--use-kitchen-attention": "kitchen-attention-backend",
    "--moe-use-upcycling": "moe-upcycling-granularity",
    "--moe-paged-stash": """
        moe-paged-stash-page-size moe-paged-stash-buffer-size-factor-cpu moe-paged-stash-buffer-size-factor-cuda
        """,
    "--moe-router-load-balancing-type quantile_balancing": """
        moe-router-quantile-balancing-ema moe-router-quantile-balancing-estimation-scope moe-router-qb-num-bins
        """,
    "--experimental-attention-variant dsa": """
        dsa-indexer-skip-topk-offset dsa-indexer-topk-freq dsa-kernel-backend dsa-indexer-mode
        dsa-indexer-weights-proj-output-dtype dsa-indexer-kpool
        """,
    "--experimental-attention-variant dsv4_hybrid": """
        csa-window-size csa-compress-rotary-base csa-compress-ratios csa-dense-mode output-projection-groups
        output-projection-lora-rank
        """,
    "--spec gdp_stack_spec": """
        gdp-num-householder gdp-cutedsl-kernel gdp-num-chunk-states-to-recompute gdp-g-clamp-value
        """,
    "--enable-mhc-connections": """
        mhc-num-residual-streams mhc-sinkhorn-iterations mhc-init-gating-factor mhc-recompute-layer-num
        mhc-norm-eps-inside-sqrt mhc-keep-mappings-in-fp32 no-mhc-learned-output-contract
        disable-mhc-learned-output-contract use-fused-mhc mhc-fused-backend mhc-recompute-attn-cuda-graph-split
        """,
    "--wide-residual 2": """
        wide-residual-streamwise-sigmoid-init-scale wide-residual-learned-retention wide-residual-retention-init
        wide-residual-retention-max-forget
        """,
    "--position-embedding-type relative": "relative-attention-max-distance relative-attention-num-buckets",
    "--optimizer sgd": "sgd-momentum",
    "--optimizer lion": "lion-beta1 lion-beta2",
    "--step-lr-rescale-schedule 0:1": "step-lr-rescale-warmup-samples",
    "--fim-data": """
        fim-rate fim-spm-rate fim-prefix-token fim-middle-token fim-suffix-token fim-pad-token fim-eod-token
        """,
    "--logits-load-dir D": """
        logits-load-decode-threads logits-load-kd-loss-alpha logits-load-msc-prefetch-depth logits-load-prefetch-factor
        """,
    "--logits-save-dir D": "logits-save-dtype logits-save-top-p-min-k logits-save-top-k",
    "--non-persistent-ckpt-type local": "non-persistent-local-ckpt-algo",
    "--replication": "replication-factor replication-jump",
    "--adlr-autoresume": "adlr-autoresume-interval",
    "--enable-ft-package": "ft-num-warmup-iters",
    "--error-injection-rate 1": "error-injection-type",
    "--check-for-spiky-loss": "spiky-loss-factor",
    "--inprocess-restart": """
        inprocess-active-world-size inprocess-barrier-timeout inprocess-completion-timeout inprocess-granularity
        inprocess-hard-timeout inprocess-heartbeat-interval inprocess-heartbeat-timeout inprocess-last-call-wait
        inprocess-max-iterations inprocess-monitor-process-interval inprocess-monitor-thread-interval
        inprocess-progress-watchdog-interval inprocess-soft-timeout inprocess-termination-grace-time
        """,
    "--batch-invariant-mode": """
        batch-invariant-backend batch-invariant-collective batch-invariant-peer-tp-size moe-ep-invariant-combine
        """,
}
_SETTING_NAMES = {name for names in SETTINGS.values() for name in names.split()}


def _value(word: str) -> str | float:
    try:
        return float(word)
    except ValueError:
        return word


def asks_for_nothing(name: str, words: Sequence[str]) -> bool:
    """`name` is as users type it, without its two dashes."""
    if name in _SETTING_NAMES:
        return True
    match [_value(word) for word in words]:
        case [float(number)] if name in _OFF_BELOW_ZERO:
            return number < 0
        case [_, spec] if spec in HYBRID_SPECS:
            return name == "spec"
        case [value]:
            return value == NEUTRAL_VALUES.get(name)
    return False
