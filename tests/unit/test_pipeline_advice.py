"""Each way on that the error about a pipeline's layers names must work."""

import re
from itertools import product

import pytest

from megatron_ext.config.layout import stage_layers
from megatron_ext.config.resolve import resolve
from megatron_ext.config.setting import field_name
from megatron_ext.validation import pipeline_problems
from tests.harness import GPT, refusal

GIVEN = [
    {},
    {"num_virtual_stages_per_pipeline_rank": 2},
    {"num_layers_per_virtual_pipeline_stage": 2},
    {"account_for_loss_in_pipeline_split": True},
    {"decoder_last_pipeline_num_layers": 3},
]


def problems(flags):
    return list(pipeline_problems(flags["num_layers"], resolve(flags).parallel))


def followed(flags, way):
    """The flags after each choice that a way offers."""
    wanted, _, dropped = way.partition(" in place of ")
    kept = {name: value for name, value in flags.items() if name not in map(field_name, dropped.split(" and "))}
    choices = {
        field_name(flag): values.split(" or ") for flag, values in re.findall(r"(--\S+) (\d+(?: or \d+)?)", wanted)
    }
    return [kept | dict(zip(choices, map(int, values), strict=True)) for values in product(*choices.values())]


def test_61_layers_on_8_stages_stay_61_layers_on_8_stages():
    flags = GPT | {"num_layers": 61, "pipeline_model_parallel_size": 8, "nproc": 8}
    (mended,) = followed(flags, refusal(flags).partition("; use ")[2].split(", or ")[0])
    stages = stage_layers(mended["num_layers"], resolve(mended).parallel)
    assert [len(chunk) for (chunk,) in stages] == [7, 8, 8, 8, 8, 8, 8, 6]


@pytest.mark.parametrize("given", GIVEN, ids=lambda given: "".join(given))
def test_every_way_on_works_and_the_first_keeps_the_model_and_the_stages(given):
    for layers, stages in product((3, 7, 9, 12, 22, 61), (2, 3, 4, 8)):
        flags = given | {"num_layers": layers, "pipeline_model_parallel_size": stages}
        for problem in problems(flags):
            choices = [one for way in problem.partition("; use ")[2].split(", or ") for one in followed(flags, way)]
            assert choices and not any(map(problems, choices)), problem
            if layers >= stages:
                assert (choices[0]["num_layers"], choices[0]["pipeline_model_parallel_size"]) == (layers, stages), (
                    problem
                )
