# A Llama-style model of under a million parameters, on random tokens. It trains in seconds on a CPU.
num-layers: 4
hidden-size: 128
num-attention-heads: 4
group-query-attention: true
num-query-groups: 2
seq-length: 64
position-embedding-type: rope
normalization: RMSNorm
swiglu: true
disable-bias-linear: true
attention-dropout: 0
hidden-dropout: 0

mock-data: true
tokenizer-type: NullTokenizer
vocab-size: 1000

micro-batch-size: 2
global-batch-size: 16
train-iters: 30
lr: 2e-3
lr-decay-style: cosine
lr-warmup-iters: 3
eval-iters: 2
log-interval: 5
