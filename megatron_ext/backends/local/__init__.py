"""Our own layers, on PyTorch's kernels. A block of them compiles to one graph."""
