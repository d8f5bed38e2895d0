# OLMo 2 1B's first stage, 4 trillion tokens, on 8 or more GPUs of 80 GB. From allenai/OLMo,
# configs/official-0425/OLMo2-1B-stage1.yaml. There the initial weights are cut at three deviations, and norms decay
# too. Add --data-path, and --tokenizer-model with the dolma2 tokenizer or another of at most 100,352 tokens.
num-layers: 16
hidden-size: 2048
ffn-hidden-size: 8192
num-attention-heads: 16
seq-length: 4096
vocab-size: 100_352
position-embedding-type: rope
rotary-base: 500_000
normalization: RMSNorm
norm-epsilon: 1e-6
norm-placement: post
qk-layernorm-across-heads: true
swiglu: true
disable-bias-linear: true
untie-embeddings-and-output-weights: true
output-init-method-std: 0.02
attention-dropout: 0
hidden-dropout: 0

bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true

micro-batch-size: 4
global-batch-size: 512
train-iters: 1_907_359
lr: 4e-4
min-lr: 4e-5
lr-decay-style: cosine
# The cosine is laid out for 5 trillion tokens, and the stage ends before it does.
lr-decay-iters: 2_384_186
lr-warmup-iters: 4000
adam-beta2: 0.95
weight-decay: 0.1
no-embedding-weight-decay: true
z-loss-coeff: 1e-5

eval-iters: 10
log-interval: 10
