# GPT-3 175B for 300 billion tokens, on 1,024 GPUs of 80 GB: TP 8 × PP 8 × DP 16. Add --data-path.
num-layers: 96
hidden-size: 12288
num-attention-heads: 96
seq-length: 2048
init-method-std: 0.006
attention-dropout: 0
hidden-dropout: 0
tokenizer-type: HuggingFaceTokenizer
tokenizer-model: openai-community/gpt2

bf16: true
tensor-model-parallel-size: 8
sequence-parallel: true
pipeline-model-parallel-size: 8
num-layers-per-virtual-pipeline-stage: 2
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true

micro-batch-size: 1
global-batch-size: 1536
rampup-batch-size: [128, 128, 2_000_000]
train-samples: 146_484_375
lr: 6e-5
min-lr: 6e-6
lr-decay-style: cosine
lr-decay-samples: 126_953_125
lr-warmup-samples: 183_105
adam-beta2: 0.95
weight-decay: 0.1

eval-iters: 10
log-interval: 10
