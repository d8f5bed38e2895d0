"""How long a plan's run takes, as a range that follows from the planner's error on published runs."""

from dataclasses import dataclass

from megatron_ext.architecture import architecture_of
from megatron_ext.config.schema import Config
from megatron_ext.planner import published
from megatron_ext.planner.hardware import GPU
from megatron_ext.planner.layer_timing import attended_length
from megatron_ext.planner.search import Plan

# Nine in ten published runs took within this factor of the predicted time. `benchmarks/published.py` measures it.
# The range reaches as far up as down: the runs are of other trainers, so which way they lean says nothing of ours.
ERROR_FACTORS = {"dense": 1.43, "with experts": 1.57}


@dataclass(frozen=True)
class Estimate:
    low: float
    likely: float
    high: float

    def __add__(self, other: "Estimate") -> "Estimate":
        """The ends add up, since one trainer on one cluster is off in the same direction throughout."""
        return Estimate(self.low + other.low, self.likely + other.likely, self.high + other.high)

    def times(self, factor: float) -> "Estimate":
        return Estimate(factor * self.low, factor * self.likely, factor * self.high)


def kind_of(config: Config) -> str:
    return "with experts" if config.model.num_experts else "dense"


def flops_per_token(config: Config) -> float:
    return architecture_of(config).flops_per_token_of(attended_length(config))


def _top_speed(config: Config, gpu: GPU) -> float:
    """Tokens/s per GPU: the best published run's, and no more than if all the work were large matmuls."""
    tflops = (gpu.fp8_tflops if config.precision.fp8_format else 0) or gpu.tflops
    return min(published.best_speed(config, gpu), tflops * 1e12 * gpu.matmul_share / flops_per_token(config))


def tokens(config: Config) -> int:
    """Of the whole run, and 0 if the flags give it no length."""
    return config.batch.end()[1] * config.model.seq_length


def days(plan: Plan, gpu: GPU) -> Estimate | None:
    """In the steps alone, without saves, evaluations and restarts."""
    config, speed = plan.config, plan.tokens_per_s_per_gpu
    if not tokens(config):
        return None
    factor = ERROR_FACTORS[kind_of(config)]
    room = min(factor, max(1, _top_speed(config, gpu) / speed))
    return Estimate(1 / room, 1, factor).times(tokens(config) / speed / config.world_size / 86_400)


def gpu_hours(days: Estimate, gpus: int) -> Estimate:
    return days.times(24 * gpus)
