# GPT-2 124M for 10 billion tokens, on 1 to 8 GPUs. Add --data-path.
num-layers: 12
hidden-size: 768
num-attention-heads: 12
seq-length: 1024
attention-dropout: 0
hidden-dropout: 0
tokenizer-type: HuggingFaceTokenizer
tokenizer-model: openai-community/gpt2

bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true

micro-batch-size: 32
global-batch-size: 512
train-iters: 19_000
lr: 6e-4
min-lr: 6e-5
lr-decay-style: cosine
lr-warmup-iters: 700
adam-beta2: 0.95
weight-decay: 0.1

eval-interval: 500
eval-iters: 10
log-interval: 10
