# The main run of docs/comparing.md: a warm-up, and then a constant rate from which cooldowns can branch.
num-layers: 2
hidden-size: 96
num-attention-heads: 4
seq-length: 64
position-embedding-type: rope
normalization: RMSNorm
swiglu: true
disable-bias-linear: true
attention-dropout: 0
hidden-dropout: 0

tokenizer-model: tok.model
data-path: 0.9 code_text_document 0.1 prose_text_document
split: 90,10,0
validation-set-names: [code, prose]

micro-batch-size: 8
global-batch-size: 8
train-iters: 500
lr: 4e-3
lr-decay-style: constant
lr-warmup-iters: 20
adam-beta2: 0.95

eval-interval: 50
eval-iters: 12
eval-tasks: [word_order.yaml]
log-interval: 50
save-interval: 50
save-retain-interval: 100
