"""The emulated GPU must find each of these. The same flags pass without the fault."""

import pytest

from benchmarks.comparisons import FIXED_ROUTES
from tests.dry_run.models import BF16, FP8
from tests.emulated import faults
from tests.emulated.models import EXPERTS, LLAMA, MASKED, ODD
from tests.emulated.runs import assert_equals_cpu
from tests.harness import DOCUMENTS, OVERLAPS, layout

OVERLAPPED_ZERO_1 = LLAMA | layout(dp=2, zero=1, global_batch_size=8, **OVERLAPS)
BY_THE_HOST = "the host touches what a copy to the host writes"
RACES = {
    "SNAPSHOT": (LLAMA | {"async_save": True}, BY_THE_HOST),
    "TP_TRANSFER": (LLAMA | layout(tp=2, sp=True, tp_comm_overlap=True), "aten::mm reads what receive writes"),
    "GRADIENT_SUM": (OVERLAPPED_ZERO_1, "reads what reduce-scatter writes"),
    "WEIGHT_GATHER": (OVERLAPPED_ZERO_1, "reads what all-gather writes"),
    # With more microbatches, the host waits anyway to add their gradients.
    "OFFLOAD_COPY": (LLAMA | {"cpu_offload": True, "global_batch_size": 2}, BY_THE_HOST),
    "BUFFER_REUSE": (LLAMA | layout(dp=2, zero=3), "aten::_foreach_copy_ writes what all-gather writes"),
}
WRONG_VALUES = {
    "OVERWRITTEN_GRADIENT": LLAMA | BF16,
    "IDLE_EXPERTS": EXPERTS | FIXED_ROUTES | BF16 | {"num_experts": 48, "seq_length": 8},
    "FP8_SCALE": LLAMA | FP8,
    # In bf16, where the loss and the gradient norm stay within their limits.
    "PADDED_SCALE": LLAMA | ODD | BF16,
    "GROUP_ORDER": LLAMA,
    "FIRST_SAMPLES_MASK": LLAMA | DOCUMENTS | MASKED | {"num_layers": 1},
}


@pytest.mark.parametrize("name", RACES)
def test_a_missing_wait_is_a_race(name):
    flags, race = RACES[name]
    assert_equals_cpu(flags)
    with pytest.raises(pytest.fail.Exception, match=f"there is a race: .*{race}"):
        assert_equals_cpu(flags, getattr(faults, name))


@pytest.mark.parametrize("name", WRONG_VALUES)
def test_a_wrong_value_shows_in_a_gradient(name):
    assert_equals_cpu(WRONG_VALUES[name])
    with pytest.raises(RuntimeError, match=r"the gradient of .* is off by"):
        assert_equals_cpu(WRONG_VALUES[name], getattr(faults, name))
