# SmolLM3 3B from its first step to its chat model, in seven phases, laid out for 384 H100s. The sources are
#   huggingface/smollm, text/pretraining/smollm3/*.yaml             the five phases of pretraining
#   huggingface/alignment-handbook, recipes/smollm3/sft/*.yaml      the two phases on chats
#   huggingface/blog, smollm3.md                                    the tokens in those two
# Add --save and --load, and --tokenizer-model with a tokenizer of at most 128,256 tokens that has those of your chat
# template. Put the token files in tokens/, or make that a link to them.
#
# The published blends have 41 to 57 sources. Here their weights are summed by domain, in percent:
#   reference        peS2o, Wikipedia and Cosmopedia 2
#   multilingual     FineWeb2 and FineWeb2-HQ, in 14 languages
#   math-3plus       FineMath 3+ and InfiWebMath 3+
#   math-4plus       FineMath 4+, InfiWebMath 4+ and MegaMath
#   code-forums      StackExchange, pull requests, issues and notebooks
#   reasoning        OpenMathInstruct-2, OpenMathReasoning and smaller sets of worked problems
#   long-reasoning   the reasoning and instruction sets that only the long-context phases have
#   traces, chats    the Mid and the SFT part of SmolTalk2, preprocessed with --json-keys messages
#
# What differs from the published run:
# - It decays the norms' weights in pretraining too, and holds no data out.
# - It runs the last four stages on 64 or 96 GPUs.
# - Its two stages on chats have schedules for five epochs, and stop after four. Here the decay ends with the phase.
# - It renders each of those two with a template of its own. A run here takes chats of one template.
# - Its preference tuning and its merging of models follow these phases, and are left out.
num-layers: 36
hidden-size: 2048
ffn-hidden-size: 11008
num-attention-heads: 16
group-query-attention: true
num-query-groups: 4
seq-length: 4096
vocab-size: 128_256
position-embedding-type: rope
rotary-base: 50_000
no-rope-freq: 4
reset-attention-mask: true
reset-position-ids: true
normalization: RMSNorm
norm-epsilon: 1e-6
swiglu: true
disable-bias-linear: true
attention-dropout: 0
hidden-dropout: 0

bf16: true
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
tensor-model-parallel-size: 2
sequence-parallel: true

micro-batch-size: 3
global-batch-size: 576
lr: 2e-4
adam-beta2: 0.95
weight-decay: 0.1
no-embedding-weight-decay: true

split: 999,1,0
eval-iters: 10
save-interval: 2000
keep-checkpoints: 5
log-interval: 10

phases:
  - name: stable-1 # 8.1T tokens
    train-iters: 3_450_000
    lr-decay-style: constant
    lr-warmup-iters: 2000
    data-path: >-
      33.3 tokens/fineweb-edu_text_document 37 tokens/dclm_text_document
      2.1 tokens/reference_text_document 12 tokens/multilingual_text_document
      2.7 tokens/math-3plus_text_document
      10.98 tokens/stack-v2_text_document 1.92 tokens/code-forums_text_document

  - name: stable-2 # 1.8T tokens
    train-iters: 748_000
    lr-decay-style: constant
    data-path: >-
      30 tokens/fineweb-edu_text_document 33 tokens/dclm_text_document
      1.7 tokens/reference_text_document 11.7 tokens/multilingual_text_document
      2 tokens/math-3plus_text_document 7.08 tokens/math-4plus_text_document
      1.17 tokens/stack-v2_text_document 10.56 tokens/stack-edu_text_document 2.79 tokens/code-forums_text_document

  - name: decay # 1.2T tokens
    train-iters: 522_000
    lr-decay-style: linear
    data-path: >-
      20 tokens/fineweb-edu_text_document 30 tokens/dclm_text_document
      1.42 tokens/reference_text_document 12.4 tokens/multilingual_text_document
      0.4 tokens/math-3plus_text_document 11.1 tokens/math-4plus_text_document
      21.17 tokens/stack-edu_text_document 2.26 tokens/code-forums_text_document
      1.81 tokens/reasoning_text_document

  - name: 32k # 47B tokens
    seq-length: 32_768
    max-position-embeddings: 32_768
    rotary-base: 2_000_000 # as in the config; the blog says 1.5M
    context-parallel-size: 8
    global-batch-size: 72
    train-iters: 20_000
    lr: 2e-5
    lr-decay-style: cosine
    lr-warmup-iters: 1000
    data-path: >-
      12.54 tokens/fineweb-edu_text_document 26.86 tokens/dclm_text_document
      1.27 tokens/reference_text_document 11.11 tokens/multilingual_text_document
      0.36 tokens/math-3plus_text_document 11.73 tokens/math-4plus_text_document
      20.75 tokens/stack-edu_text_document 2.02 tokens/code-forums_text_document
      3.36 tokens/reasoning_text_document 10 tokens/long-reasoning_text_document

  - name: 64k # 52B tokens
    seq-length: 65_536
    max-position-embeddings: 65_536
    rotary-base: 5_000_000
    context-parallel-size: 16
    global-batch-size: 36
    train-iters: 22_000
    no-load-optim: true
    lr: 2e-5
    lr-decay-style: cosine
    lr-warmup-iters: 1000
    data-path: >-
      15.19 tokens/fineweb-edu_text_document 24.66 tokens/dclm_text_document
      0.77 tokens/reference_text_document 10.81 tokens/multilingual_text_document
      0.36 tokens/math-3plus_text_document 8.94 tokens/math-4plus_text_document
      19.16 tokens/stack-edu_text_document 0.75 tokens/code-forums_text_document
      4.36 tokens/reasoning_text_document 15 tokens/long-reasoning_text_document

  - name: reasoning # every token of the chats is learned
    sft: false
    seq-length: 32_768
    tensor-model-parallel-size: 1
    sequence-parallel: false
    context-parallel-size: 8
    pipeline-model-parallel-size: 3
    decoder-last-pipeline-num-layers: 10
    micro-batch-size: 1
    global-batch-size: 128
    train-tokens: 140B
    no-load-optim: true
    lr: 2e-5
    min-lr: 2e-6
    lr-decay-style: cosine
    lr-warmup-fraction: 0.03
    adam-beta2: 0.999
    weight-decay: 0
    clip-grad: 0.2
    data-path: tokens/traces_messages_document

  - name: chat # only the assistant's turns are learned
    sft: true
    seq-length: 65_536
    tensor-model-parallel-size: 1
    sequence-parallel: false
    context-parallel-size: 8
    pipeline-model-parallel-size: 3
    decoder-last-pipeline-num-layers: 10
    micro-batch-size: 1
    global-batch-size: 128
    train-tokens: 8B
    no-load-optim: true
    lr: 2e-5
    min-lr: 2e-6
    lr-decay-style: cosine
    lr-warmup-fraction: 0.03
    adam-beta2: 0.999
    weight-decay: 0
    clip-grad: 0.2
    data-path: tokens/chats_messages_document
