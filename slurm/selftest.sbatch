#!/usr/bin/env bash
# Tests a job's layout on your own GPUs and network: a shrunk model, stopped and resumed, against one CPU process.
# A job in 16 bits also runs in fp32, where each gradient can be compared closely.
# Under sequence parallelism it then times a few full-sized layers with --tp-comm-overlap, and without it.
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 slurm/selftest.sbatch --config F.yaml
# SRUN_OPTIONS is added to each srun, for a container.
#SBATCH --job-name=selftest
#SBATCH --output=%x-%j.out
#SBATCH --time=20
set -eu

folder=$PWD/selftest-$SLURM_JOB_ID
read -ra options <<< "${SRUN_OPTIONS:-}"
all=(srun --kill-on-bad-exit=1 --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "${options[@]}")
# After `sbatch --gpus`, a step asks for all of the job's GPUs unless told otherwise, and one node has too few.
one=("${all[@]}" --nodes=1 --ntasks=1 --ntasks-per-node=1 ${SLURM_GPUS:+--gpus=1})
program=("${PYTHON:-python3}" -m megatron_ext)

"${one[@]}" "${program[@]}" verify "$@" --world-size "${SLURM_NTASKS:-$SLURM_NNODES}" --write "$folder"
"${one[@]}" "${program[@]}" train --config "$folder/reference.yaml"
"${all[@]}" "${program[@]}" train --config "$folder/layout.yaml" --exit-interval 3
"${all[@]}" "${program[@]}" train --config "$folder/layout.yaml"
if [[ -f $folder/layout-fp32.yaml ]]; then
    "${all[@]}" "${program[@]}" train --config "$folder/layout-fp32.yaml"
fi
"${one[@]}" "${program[@]}" verify --compare "$folder"

if [[ -f $folder/overlap-on.yaml ]]; then
    "${all[@]}" "${program[@]}" train --config "$folder/overlap-off.yaml"
    "${all[@]}" "${program[@]}" train --config "$folder/overlap-on.yaml"
    "${one[@]}" "${program[@]}" verify --compare-overlap "$folder"
fi
