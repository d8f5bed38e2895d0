"""The chunked scan and its own backward pass, against the recurrence token by token in fp64."""

import pytest
import torch
import torch.nn.functional as F

from megatron_ext.nn.mixers.chunked_scan import CHUNK
from megatron_ext.nn.mixers.scan import scan


def token_by_token(query, key, value, log_decay, step, corrects):
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    state, outputs = value.new_zeros(len(value), value.shape[2], key.shape[3], value.shape[3]), []
    for q, k, v, g, b in zip(*(x.unbind(1) for x in (query, key, value, log_decay, step)), strict=True):
        state = state * g.exp()[..., None, None]
        written = v - torch.einsum("shk,shkv->shv", k, state) if corrects else v
        state = state + torch.einsum("shk,shv,sh->shkv", k, written, b)
        outputs.append(torch.einsum("shk,shkv->shv", q, state))
    return torch.stack(outputs, dim=1)


@pytest.mark.parametrize("corrects", [True, False], ids=["delta-rule", "mamba"])
@pytest.mark.parametrize("length", [1, CHUNK, 3 * CHUNK + 5])
def test_it_equals_the_recurrence(corrects, length):
    torch.manual_seed(0)
    query, key = F.normalize(torch.randn(2, 2, length, 2, 7), dim=-1)
    value, grad = torch.randn(2, 2, length, 6, 5)
    # From a memory of hundreds of tokens to none. The second sample restarts within a chunk, and at both ends of one.
    log_decay = -torch.rand(2, length, 6) * torch.logspace(-2, 2, 6)
    log_decay[1, [n for n in (9, CHUNK, 2 * CHUNK - 1) if n < length]] = -torch.inf
    found = []
    for function, dtype in ((scan, torch.float32), (token_by_token, torch.float64)):
        torch.manual_seed(1)
        inputs = [
            x.to(dtype).detach().requires_grad_() for x in (query, key, value, log_decay, 2 * torch.rand(2, length, 6))
        ]
        output = function(*inputs, corrects)
        found.append([output, *torch.autograd.grad(output, inputs, grad.to(dtype))])
    torch.testing.assert_close(*found, rtol=1e-5, atol=2e-5, check_dtype=False)
