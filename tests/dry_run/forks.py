"""The settings under which a process can import torch once, and fork each rank from that."""

import os


def allow_forks():
    """Call it before the imports. Neither a thread pool nor CUDA survives a fork, so they must start neither."""
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "TORCH_CPP_LOG_LEVEL": "ERROR"}
