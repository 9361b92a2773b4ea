"""The flags that every Hydra app has."""

import sys

import pytest
from hydra._internal.utils import get_args_parser

from runner import cli
from tests.command import run


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra's parser can't be built there")
def test_the_flags_are_those_of_hydra():
    def flags(parser):
        return {
            action.dest: (action.option_strings, action.nargs, list(action.choices or ()))
            for action in parser._actions
        }

    assert flags(cli._parser()) == flags(get_args_parser())


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--help", "== Config groups =="),
        ("--hydra-help", "--multirun,-m : Run a sweep"),
        ("--cfg job --package model model=mlp", "runner_plugins.models.mlp.MLP"),
        ("-sc install=bash", "complete "),
        ("-sc query=bash", "optimization=int4"),
    ],
)
def test_a_flag_shows_its_text_and_runs_nothing(tmp_path, words, shown):
    ended = run(tmp_path, *words.split(), environment={"COMP_LINE": "runner optimization=in"})
    assert shown in ended.output
    assert list(tmp_path.iterdir()) == []
