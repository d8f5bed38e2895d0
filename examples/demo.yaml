# `make demo`: TP2 × interleaved PP2, on the files that examples/demo.sh makes.
num-layers: 4
hidden-size: 96
num-attention-heads: 4
seq-length: 64
position-embedding-type: rope
normalization: RMSNorm
swiglu: true
disable-bias-linear: true
attention-dropout: 0
hidden-dropout: 0

nproc: 4
distributed-backend: gloo
tensor-model-parallel-size: 2
pipeline-model-parallel-size: 2
num-layers-per-virtual-pipeline-stage: 1
use-distributed-optimizer: true

data-path: runs/demo/python_text_document
split: 94,5,1
tokenizer-model: runs/demo/tok.model

micro-batch-size: 8
global-batch-size: 16
train-iters: 300
lr: 5e-3
min-lr: 5e-4
lr-decay-style: cosine
lr-warmup-iters: 20
adam-beta2: 0.95

save: runs/demo/checkpoints
load: runs/demo/checkpoints
eval-interval: 50
eval-iters: 4
log-interval: 25
metrics-file: runs/demo/metrics.jsonl
