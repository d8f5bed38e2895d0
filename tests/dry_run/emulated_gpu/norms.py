"""What a fused norm computes: all in fp32, over the last axis. Without a mean it is an RMS norm."""


def forward(x, weight, bias, eps, centers):
    """The output, the mean, and the inverse of the standard deviation."""
    x = x.float()
    mean = x.mean(-1, keepdim=True) if centers else None
    x = x - mean if centers else x
    inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * inverse * (1 if weight is None else weight) + (0 if bias is None else bias), mean, inverse


def backward(grad, x, weight, mean, inverse):
    """For the input, the weight and the bias."""
    rows, grad = (one.float().reshape(-1, x.shape[-1]) for one in (x, grad))
    inverse = inverse.reshape(-1, 1)
    normed = (rows if mean is None else rows - mean.reshape(-1, 1)) * inverse
    of_normed = grad * (1 if weight is None else weight)
    of_rows = of_normed - normed * (of_normed * normed).mean(-1, keepdim=True)
    if mean is not None:
        of_rows -= of_normed.mean(-1, keepdim=True)
    return (of_rows * inverse).view(x.shape), (grad * normed).sum(0), grad.sum(0)
