"""Pretrain a GPT or Llama-style model with Megatron-LM's flags. `--help` lists them.

python pretrain_gpt.py --config examples/tiny.yaml
python pretrain_gpt.py --config examples/tiny.yaml --nproc 2 --tensor-model-parallel-size 2
torchrun --nproc-per-node 8 pretrain_gpt.py --config examples/gpt2-124m.yaml --data-path corpus_text_document
"""

import sys

from megatron_ext.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
