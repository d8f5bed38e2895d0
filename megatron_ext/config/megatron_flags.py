"""The flags of Megatron-LM and its forks that are not ours. Each is an alias, is ignored, or is refused.

Names are written as users type them. Only refusals may hold shell-style wildcards: a flag is ignored by its own
name, once someone has read what it does.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from megatron_ext.config.flag import truth
from megatron_ext.config.neutral import HYBRID_SPECS, asks_for_nothing

# A switch that stands for other flags.
SWITCH_ALIASES = {
    "use-rotary-position-embeddings": {"position-embedding-type": "rope"},
    "openai-gelu": {"gelu-form": "tanh"},
    "checkpoint-activations": {"recompute-granularity": "full"},
    "override-lr-scheduler": {"override-opt-param-scheduler": "true"},
    "use-checkpoint-lr-scheduler": {"use-checkpoint-opt-param-scheduler": "true"},
    "moe-layer-recompute": {"recompute-granularity": "full"},
    "use-torch-fsdp2": {"zero-stage": "3"},
    "optimizer-cpu-offload": {"cpu-offload": "true"},
    "squared-relu": {"activation": "squared-relu"},
    "quick-geglu": {"activation": "quick-geglu"},
    "geglu": {"activation": "geglu"},
    "skip-train": {"eval-only": "true"},
    "dataloader-inter-document-masking": {"reset-attention-mask": "true", "reset-position-ids": "true"},
    "exit-signal-handler-for-training": {"exit-signal-handler": "true"},
}
RENAMED = {
    "layernorm-epsilon": "norm-epsilon",
    "batch-size": "micro-batch-size",
    "model-parallel-size": "tensor-model-parallel-size",
    "warmup": "lr-warmup-fraction",
    "encoder-num-layers": "num-layers",
    "encoder-seq-length": "seq-length",
    "checkpoint-num-layers": "recompute-num-layers",
    "persistent-save-interval": "save-interval",
    "dist-ckpt-format": "ckpt-format",
    "tokenizer-name-or-path": "tokenizer-model",
    "pad-vocab-size-to": "padded-vocab-size",
    "wandb-name": "wandb-exp-name",
    "null-tokenizer-eod-id": "eod-token",
    "hybrid-override-pattern": "hybrid-layer-pattern",
    "muon-nesterov": "muon-use-nesterov",
    "original-max-position-embeddings": "yarn-original-max-position-embeddings",
}
RENAMED_VALUES = {
    ("lr-wsd-decay-style", "1-sqrt"): "minus_sqrt",
    ("eval-iters", "-1"): "0",
    ("tokenizer-type", "PretrainedFromHF"): "HuggingFaceTokenizer",
}

# Ignored here, though a user may count on what they do in Megatron-LM. Each gets a note of its own.
EFFECTS_THERE = {
    "no-bias-gelu-fusion": "gives GELU its exact form; for that, give --gelu-form exact",
    "use-te-activation-func": "gives GELU its tanh form; for that, give --gelu-form tanh",
    "fp8-amax-history-len": "sets delayed scaling's history; here each tensor is scaled by its own maximum",
    "fp8-amax-compute-algo": "reads delayed scaling's history; here each tensor is scaled by its own maximum",
    "padded-vocab-size": "adds tokens to the softmax; for a vocabulary of that size, give --vocab-size",
    "result-rejected-tracker-filename": "skips the iterations that the file lists; here, see --spike-factor",
    "wandb-run-id": "names the W&B run to resume; here a resume goes on with the run in --save's run_id.txt",
    "attention-latent-norm-epsilon": "acts only on DeepSeek-V4's attention; for MLA, give --latent-norm-epsilon",
}

IGNORED = {
    "choice of kernels": """
        use-flash-attn attention-backend flash-attention-version attention-softmax-in-fp32 no-bias-dropout-fusion
        no-bias-swiglu-fusion no-gradient-accumulation-fusion no-gradient-reduce-div-fusion no-masked-softmax-fusion
        no-rope-fusion no-scaled-masked-softmax-fusion cross-entropy-loss-fusion cross-entropy-fusion-impl
        no-persist-layer-norm disable-jit-fuser onnx-safe apply-query-key-layer-scaling no-query-key-layer-scaling
        fp16-lm-cross-entropy use-mcore-models use-legacy-models disable-bf16-reduced-precision-matmul enable-cuda-graph
        external-cuda-graph optimizer-cuda-graph delay-offload-until-cuda-graph cuda-graph-impl cuda-graph-modules
        cuda-graph-scope cuda-graph-warmup-steps te-rng-tracker enable-experimental qknorm-impl
        no-clone-scatter-output-in-embedding disable-clone-scatter-output-in-embedding fused-residual-rmsnorm
        abort-on-unmet-fused-kernel-constraints use-transformer-engine-op-fuser use-grouped-gemm-for-dense-mlp
        use-grouped-gemm-for-shared-expert mla-down-proj-fusion use-fused-weighted-squared-relu output-logit-dtype
        fp8-interval rmsnorm-impl cuda-graph-pair-hybrid-layers muon-use-syrk muon-ns-batch-size
        muon-no-concurrent-groups triton-autotune-mode triton-autotune-modules triton-autotune-config-invariant
        triton-autotune-table-path triton-autotune-record-path triton-autotune-on-miss triton-autotune-verify-every
        triton-autotune-verify-strict triton-autotune-enumerate-autotuners triton-autotune-chaos
        triton-autotune-block-sizes gdn-kernel-backend gdn-pre-gated-delta-rule-fusion gdn-gated-output-norm-fusion
        gdn-conv-pad-alignment mamba-kernel-backend disable-mamba-mem-eff-path
        """,
    "how tokens reach their experts": """
        moe-grouped-gemm moe-use-legacy-grouped-gemm moe-token-dispatcher-type moe-flex-dispatcher-backend
        moe-enable-deepep moe-deepep-num-sms moe-hybridep-num-sms moe-flex-dispatcher-num-sms moe-permute-fusion
        moe-router-fusion moe-shared-expert-overlap moe-token-drop-policy moe-per-layer-logging
        moe-single-grouped-weight moe-single-grouped-bias
        ep-overlap-early-attn-memory-release moe-router-padding-for-fp8 moe-router-padding-for-quantization
        moe-permute-fusion-into-hybridep moe-hybridep-num-blocks-permute moe-hybridep-num-blocks-unpermute
        moe-hybridep-num-sms-preprocessing moe-hybridep-pad-uneven-dispatch-inputs moe-ncclep-zero-copy
        moe-use-grouped-tensor no-moe-grouped-gemm disable-moe-grouped-gemm no-moe-router-aux-loss-fusion
        disable-moe-router-aux-loss-fusion moe-hybridep-routing-map-mode moe-ncclep-static-shape moe-megakernel-backend
        moe-megakernel-backend-config moe-virtual-expert-load-balance
        """,
    "memory and start-up": """
        manual-gc manual-gc-interval no-manual-gc-eval disable-manual-gc-eval empty-unused-memory-level
        use-cpu-initialization init-model-with-meta-device lazy-mpu-init local-rank use-mpi recompute-modules
        distribute-saved-activations optimizer-offload-fraction use-torch-optimizer-for-cpu-offload no-pin-cpu-grads
        no-pin-cpu-params overlap-cpu-optimizer-d2h-h2d deepspeed-activation-checkpointing partition-activations
        no-pad-vocab-size disable-pad-vocab-size mlp-chunks-for-training eval-micro-batch-size
        use-contiguous-buffers-in-local-ddp no-contiguous-buffers-in-local-ddp use-contiguous-parameters-in-local-ddp
        no-initialization eval-empty-cuda-cache external-gpu-device-mapping max-seq-length-per-sample
        residual-stream-recompute-num-layers mtp-loss-early-backward
        """,
    "how communication is scheduled": """
        DDP-impl ddp-num-buckets ddp-pad-buckets-for-high-nccl-busbw ddp-reduce-scatter-with-fp32-accumulation
        ddp-average-in-collective ddp-param-name-patterns-for-fp32-local-accumulation no-align-grad-reduce
        disable-align-grad-reduce no-align-param-gather overlap-param-gather-with-optimizer-step
        overlap-p2p-communication-warmup-flush use-ring-exchange-p2p no-scatter-gather-tensors-in-pipeline
        microbatch-group-size-per-virtual-pipeline-stage pipeline-model-parallel-comm-backend delay-wgrad-compute
        defer-embedding-wgrad-compute wgrad-deferral-limit no-async-tensor-model-parallel-allreduce
        disable-async-tensor-model-parallel-allreduce no-tp-comm-bulk-dgrad no-tp-comm-bulk-wgrad no-tp-comm-overlap-ag
        no-tp-comm-overlap-rs no-tp-comm-split-ag no-tp-comm-split-rs disable-tp-comm-bulk-dgrad
        disable-tp-comm-bulk-wgrad disable-tp-comm-overlap-ag disable-tp-comm-overlap-rs disable-tp-comm-split-ag
        disable-tp-comm-split-rs use-nccl-ub disable-symmetric-registration use-sharp sharp-enabled-group
        hierarchical-context-parallel-sizes tp-comm-bootstrap-backend tp-comm-overlap-cfg tp-comm-overlap-rs-dgrad
        fp8-param-gather reuse-grad-buf-for-mxfp8-param-ag create-all-gather-group nccl-communicator-config-path
        use-tp-pp-dp-mapping high-priority-stream-groups high-priority-a2a-comm-stream disable-gloo-process-groups
        symmetric-ar-type train-sync-interval distributed-timeout-seconds-after-init pp-partition-method
        fsdp-double-buffer fsdp-manual-registration fsdp-db-use-persist-buf-on-alloc-fail
        suggested-communication-unit-size torch-fsdp2-no-reshard-after-forward no-use-layer-wise-param-layout
        overlap-dispatch-backward-with-experts-wgrad layer-wise-param-layout create-separate-param-all-gather-groups
        attention-cp-layout no-check-optimizer-step-success disable-check-optimizer-step-success
        skip-sync-grad-norm-across-mp linear-cp-layout
        """,
    "how data is indexed": """
        data-impl data-cache-path dataloader-type dataloader-defer-npy-index-mmap dataloader-fast-cache-load
        no-mmap-bin-files no-create-attention-mask-in-dataloader disable-msc enable-msc num-dataset-builder-threads
        mid-level-dataset-surplus per-dataset-sequences-path s3-cache-path valid-num-workers
        no-data-sharding disable-data-sharding no-pin-memory disable-pin-memory no-persistent-workers
        disable-persistent-workers
        """,
    "how text is tokenized, which the trainer never does": """
        legacy-tokenizer tokenizer-hf-include-special-tokens tokenizer-hf-no-include-special-tokens
        tokenizer-hf-use-fast tokenizer-hf-no-use-fast tiktoken-num-special-tokens tiktoken-pattern
        tiktoken-special-tokens no-tokenizer-sentencepiece-ignore-extra-whitespaces
        disable-tokenizer-sentencepiece-ignore-extra-whitespaces use-gigatoken
        """,
    "how checkpoints are written and read": """
        ckpt-fully-parallel-load ckpt-fully-parallel-load-exchange-algo ckpt-fully-parallel-load-process-group
        ckpt-fully-parallel-save ckpt-fully-parallel-save-process-group no-ckpt-fully-parallel-save
        disable-ckpt-fully-parallel-save use-dist-ckpt auto-detect-ckpt-format use-persistent-ckpt-worker
        dist-ckpt-strictness dist-ckpt-workers ckpt-assume-constant-structure dist-ckpt-save-pre-mcore-014
        dist-ckpt-optim-fully-reshardable no-save-rng distrib-optim-fully-reshardable-mem-efficient
        no-strict-fsdp-dtensor-load disable-strict-fsdp-dtensor-load load-main-params-from-ckpt async-strategy
        async-ckpt-cpu-priority async-ckpt-io-priority async-ckpt-use-cpu-shm verify-integrity no-stream-ckpt-dequant
        disable-stream-ckpt-dequant no-ckpt-load-validate-sharding-integrity exit-signal-handler-for-dataloader
        disable-ckpt-load-validate-sharding-integrity no-use-tokenizer-model-from-checkpoint-args
        disable-use-tokenizer-model-from-checkpoint-args no-save-tokenizer-assets disable-save-tokenizer-assets
        ckpt-drop-redundant-extra-state ckpt-fully-parallel-load-per-rank-objects ckpt-pg-tensors-cache-create
        ckpt-pg-tensors-cache-path async-write-results-mp-mode stream-ckpt-dequant
        """,
    "what is always so here": "moe-router-skip-muon is-hybrid-model",
    "logging and self-checks": """
        log-memory-to-tensorboard log-timers-to-tensorboard log-validation-ppl-to-tensorboard
        log-world-size-to-tensorboard log-batch-size-to-tensorboard no-log-loss-scale-to-tensorboard
        disable-log-loss-scale-to-tensorboard log-learning-rate-to-tensorboard no-log-learnig-rate-to-tensorboard
        log-optimizer-states-to-tensorboard tensorboard-log-interval tensorboard-queue-size log-progress
        timing-log-level timing-log-option logging-level log-memory-interval log-device-memory-used
        log-num-zeros-in-grad log-max-attention-logit log-energy no-barrier-with-level-1-timing log-straggler
        disable-straggler-on-startup straggler-ctrlr-port straggler-minmax-count no-one-logger enable-one-logger
        one-logger-async one-logger-project one-logger-entity one-logger-run-name app-tag-run-name app-tag-run-version
        config-logger-dir use-pytorch-profiler pytorch-profiler-collect-callstack pytorch-profiler-collect-chakra
        pytorch-profiler-collect-shapes record-shapes nvtx-ranges record-memory-history memory-snapshot-path
        run-workload-inspector-server dump-param-to-param-group-map no-check-for-nan-in-loss-and-grad
        check-for-large-grads check-weight-hash-across-dp-replicas-interval rerun-mode otel-enabled otel-service-name
        otel-span-groups test-mode gpu-sniff-test-interval start-eval-at-iter flight-recorder-dump-path
        flight-recorder-trace-buffer-size flight-recorder-include-stack-trace no-flight-recorder-dump-on-timeout
        disable-flight-recorder-dump-on-timeout no-flight-recorder-extra-dump-on-exec
        disable-flight-recorder-extra-dump-on-exec no-flight-recorder-include-only-active
        disable-flight-recorder-include-only-active tensor-metrics moe-routing-trace-path
        moe-routing-trace-max-training-iters moe-routing-trace-capture-logits moe-routing-trace-capture-hidden-states
        moe-routing-trace-dump-weights
        """,
}
_IGNORED_NAMES = {name for names in IGNORED.values() for name in names.split()} | EFFECTS_THERE.keys()

# The first feature that matches names the flag.
REFUSED = {
    "reinforcement learning": "perform-rl-step rl-* no-rl-* grpo-* *langrl-* refit-*",
    "chats that the trainer renders; give them to `data_tools preprocess`, and its output to --sft": "sft-*",
    "inference": """
        *inference-* *-inference flash-decode batch-invariant-mode *-prefill max-tokens-to-oom use-legacy-static-engine
        decode-only-cuda-graphs num-speculative-tokens use-same-sampling-seed-across-dp-ranks mamba-replay-* host
        coordinator-host disagg-*
        """,
    "distillation": "logits-load-* logits-save-*",
    "dropping or padding an expert's tokens, which depends on the layout": "moe-*capacity*",
    "experts split over TP; --expert-model-parallel-size shares them out whole": "expert-tensor-* moe-extended-tp",
    "other routers and experts": "*moe-* save-tokens-per-expert-interval",
    "samples of varying length": """
        use-varlen-dataset varlen-* sequence-packing-scheduler pad-packed-seq-alignment
        cuda-graph-thd-max-packed-sequences
        """,
    "context parallelism that varies by sample": "*context-parallel* max-seqlen-per-dp-cp-rank",
    "FP4, and FP8 beyond --fp8-format and --fp8-recipe": """
        *fp8* fp4-* first-last-layers-bf16 num-layers-at-*-in-bf16 *kitchen-* te-precision-config-file
        """,
    "other forms of TP overlap; use --tp-comm-overlap": "tp-comm-*",
    "Megatron-FSDP; use --zero-stage and --zero-shard-size": """
        use-megatron-fsdp *-sharding-strategy enable-full-sharding-in-hsdp num-distributed-optimizer-instances
        megatron-fsdp-* use-custom-fsdp tensor-parallel-num-weight-shards gtp-*
        expert-num-distributed-optimizer-instances
        """,
    "DeepSpeed; use --zero-stage": "deepspeed deepspeed-config",
    "activation offload; use --recompute-granularity": """
        cpu-offloading-num-layers fine-grained-activation-offloading offload-modules min-offloaded-tensor-size
        activation-offload-fraction cpu-offloading-retain-* delta-offload-* fine-grained-offloading-*
        """,
    "other layouts; use the pipeline flags": """
        pipeline-model-parallel-layout use-mp-args-from-checkpoint-args decrease-batch-size-if-needed
        fake-process-group encoder-*-parallel-size pipeline-model-parallel-split-rank
        """,
    "other batch schedules; use --rampup-batch-size": "step-batch-size-schedule",
    "another way to give the length of the decay; use --lr-decay-iters": "max-steps",
    "steps in the learning rate": "step-lr-rescale-schedule",
    "another batch size in evaluation; change --eval-iters": "eval-global-batch-size",
    "other attention": """
        cache-mla-latents *dsa-* linear-* qk-l2-norm attn-logit-softcapping
        """,
    "other position encodings": """
        rotary-interleaved mrope-section relative-attention-*
        """,
    "other layers": """
        mtp-* *mamba-* hybrid-* heterogeneous-layers-* spec fp32-residual-connection embed-layernorm
        apply-residual-connection-post-layernorm keep-mtp-in-bf16 xielu
        enable-mhc-connections activation-func-tanh-clamp-scale* wide-residual freeze-base-model-for-mtp
        """,
    "other initialisation": "embedding-init-method-std init-method-xavier-uniform data-parallel-random-init",
    "other optimizers and losses": """
        sgd-momentum muon-* ademamix-* goldfish-* apply-wd-to-qk-layernorm no-weight-decay-cond-type start-weight-decay
        end-weight-decay weight-decay-incr-style main-*-dtype head-lr-mult lion-* freeze-all-layers
        rmsnorm-weight-decay-mult embedding-min-norm
        """,
    "a fork's own z-loss; use --z-loss-coeff": "use-z-loss",
    "no loss on a pad token that is also another special token, such as each document's end token": """
        allow-ambiguous-pad-tokens
        """,
    "Megatron-LM's phases; list yours under `phases:` in a --config file": "phase-transition-iterations",
    "other data and tokenizer options": """
        fim-* per-split-data-args-path *-weighted-split-paths*
        vocab-extra-ids tokenizer-metadata tokenizer-sentencepiece-legacy trust-remote-code
        null-tokenizer-pad-id train-full-dataset
        """,
    "other kinds of checkpoint": """
        save-dgrads-interval non-persistent-* ckpt-convert-* replication*
        save-activations-interval save-params-interval load-model-opt-format override-ckpt-iteration
        """,
    "other ways to stop and restart; slurm/train.sbatch does both": """
        fault-injector-* adlr-autoresume* inprocess-* enable-ft-package calc-ft-timeouts ft-* error-injection-*
        kill-switch-path trigger-path
        """,
    "spike detection; use --spike-factor": "check-for-spiky-loss",
    "Megatron-LM's nested YAML; use --config": "yaml-cfg",
    "models other than GPT": """
        *bert-* decoder-num-layers decoder-seq-length sample-rate mask-* short-seq-prob ict-* biencoder-* retriever-*
        titles-data-path query-in-block-prob use-one-sent-docs evidence-data-path block-data-path embedding-path
        indexer-* num-classes img-? num-channels patch-dim *class*-fraction vision-* swin-* dino-* iter-per-epoch
        retro-*
        """,
}


def _dashed(name: str) -> str:
    return name.replace("_", "-")


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(_dashed(name), pattern) for pattern in patterns.split())


def is_on(words: Sequence[str]) -> bool:
    return truth(words) is True


def is_switch_alias(name: str) -> bool:
    return _dashed(name) in SWITCH_ALIASES


def translate(name: str, words: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    """The flags, by field name, that this one stands for: itself, unless it is an alias."""
    name = _dashed(name)
    if name in SWITCH_ALIASES:
        meant = SWITCH_ALIASES[name] if is_on(words) else {}
        return [(key.replace("-", "_"), (value,)) for key, value in meant.items()]
    return [(RENAMED.get(name, name).replace("-", "_"), tuple(RENAMED_VALUES.get((name, w), w) for w in words))]


def is_ignored(name: str, words: Sequence[str]) -> bool:
    if _dashed(name) in _IGNORED_NAMES or asks_for_nothing(_dashed(name), words):
        return True
    # A feature that is turned off is not asked for. A 0 may be a number, such as a weight decay.
    return truth(words) is False and list(words) != ["0"] and missing_feature(name) is not None


def asks_for_hybrid(name: str, words: Sequence[str]) -> bool:
    """Beside a --hybrid-layer-pattern it says nothing new. Without one, Megatron-LM makes every layer a Mamba-2."""
    return (name == "is_hybrid_model" and is_on(words)) or (name == "spec" and any(w in HYBRID_SPECS for w in words))


def effect_there(name: str, words: Sequence[str]) -> str | None:
    return None if truth(words) is False else EFFECTS_THERE.get(_dashed(name))


def missing_feature(name: str) -> str | None:
    return next((feature for feature, patterns in REFUSED.items() if _matches(name, patterns)), None)
