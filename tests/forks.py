"""What lets a process import torch once, and then fork each run from that."""

import os
import threading

from tqdm import tqdm


def allow_forks():
    """Call it before the imports. Neither a thread nor CUDA survives a fork, so they must start neither."""
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    os.environ |= {"JE_ARROW_MALLOC_CONF": "background_thread:false", "HF_HUB_DISABLE_XET": "1"}
    # The first progress bar, such as one of transformers', would start a thread that takes tqdm's lock now and then.
    # It would also make that lock a semaphore that all forks share, and that one which is killed never gives back.
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())


def hash_the_compilers():
    """Their caches are keyed by a digest of their own files, which would cost each fork over a second."""
    from torch._inductor.codecache import torch_key
    from torch._inductor.runtime.triton_compat import triton_key

    torch_key()
    triton_key()
