#!/usr/bin/env bash
# From raw text to a trained model, on four ranks of one machine's CPUs.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=runs/demo
rm -rf "$out"
mkdir -p "$out"

echo "== Text, tokenizer and tokens"
"$python" examples/python_corpus.py > "$out/python.jsonl"
"$python" -m data_tools train-tokenizer --input "$out/python.jsonl" --vocab-size 1024 --output "$out/tok.model"
"$python" -m data_tools preprocess --input "$out/python.jsonl" --output-prefix "$out/python" \
    --tokenizer-model "$out/tok.model"

echo "== Training"
"$python" pretrain_gpt.py --config examples/demo.yaml

echo "== Plot, export, and a sample that transformers generates"
"$python" -m megatron_ext plot "$out/metrics.jsonl" --output "$out/plot.png"
"$python" -m megatron_ext export-hf "$out/checkpoints" --output "$out/hf"
"$python" examples/generate.py "$out/hf" "def "
