"""The flags of the installed megatron-core, whose wheel has held Megatron-LM's parser since 0.17."""

import argparse
import importlib.util

import pytest

from megatron_ext.config.parse import parse
from tests.processes import Process


def check_the_parser():
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser(add_help=False))
    flags = [flag for action in parser._actions for flag in action.option_strings]
    assert len(flags) > 700
    unknown = [flag for flag in flags if any("unknown flag" in problem for problem in parse([flag]).problems)]
    assert not unknown, f"read what these do, and add them to config/megatron_flags.py: {' '.join(unknown)}"


@pytest.mark.skipif(not importlib.util.find_spec("megatron.training"), reason="this megatron-core has no parser")
def test_no_flag_of_the_installed_release_is_unknown():
    Process(check_the_parser).wait()
