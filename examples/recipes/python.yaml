# The recipe of docs/recipes.md: pretraining, a new blend, a longer context and chats, for a CPU.
num-layers: 2
hidden-size: 96
num-attention-heads: 4
position-embedding-type: rope
normalization: RMSNorm
swiglu: true
disable-bias-linear: true
attention-dropout: 0
hidden-dropout: 0
init-method-std: 0.06
tokenizer-model: tok.model
tokenizer-special-tokens: [<|im_start|>, <|im_end|>]

seq-length: 64
micro-batch-size: 4
global-batch-size: 8
split: 90,10,0
adam-beta2: 0.95
eval-interval: 50
eval-iters: 6
log-interval: 50
save-interval: 50
keep-checkpoints: 1

phases:
  - name: pretrain
    train-tokens: 102.4K
    data-path: 0.9 code_text_document 0.1 prose_text_document
    lr: 2e-3
    lr-warmup-iters: 20
    lr-decay-style: constant

  - name: anneal
    train-iters: 100
    data-path: 0.3 code_text_document 0.7 prose_text_document
    lr: 2e-3
    min-lr: 2e-4

  - name: long
    train-iters: 30
    data-path: 0.3 code_text_document 0.7 prose_text_document
    seq-length: 256
    rotary-base: 50000
    global-batch-size: 4
    micro-batch-size: 2
    lr: 1e-3
    lr-warmup-iters: 5

  - name: chat
    train-iters: 270
    # Some plain text keeps the model from forgetting it.
    data-path: 0.8 python_messages_document 0.1 code_text_document 0.1 prose_text_document
    sft: true
    seq-length: 128
    lr: 2e-3
    lr-warmup-iters: 10
