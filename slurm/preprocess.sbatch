#!/usr/bin/env bash
# Tokenizes a corpus as an array, each task a run of the input files. Then `merge` joins the parts:
#   sbatch --array 0-63 --cpus-per-task 32 slurm/preprocess.sbatch PARTS_DIR --input shards/ --tokenizer-model M
#   python -m data_tools merge --input PARTS_DIR --output-prefix corpus_text_document
#SBATCH --job-name=preprocess
#SBATCH --output=%x-%A-%a.out
#SBATCH --open-mode=append
#SBATCH --requeue
set -eu

parts=${1:?give the folder for the parts, then the flags of data_tools preprocess}
shift
# To repeat some tasks of an array, set PARTS to the size of the whole.
index=${SLURM_ARRAY_TASK_ID:?submit it with --array 0-N} count=${PARTS:-$SLURM_ARRAY_TASK_COUNT}
exec "${PYTHON:-python3}" -m data_tools preprocess "$@" --workers "${SLURM_CPUS_PER_TASK:-1}" \
    --part "$index/$count" --output-prefix "$parts/$(printf 'part-%05d-of-%05d' "$index" "$count")"
