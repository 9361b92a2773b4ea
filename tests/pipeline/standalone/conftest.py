from functools import cache

import pytest


@pytest.fixture(scope="package")
def moved_run(tmp_path_factory):
    """Gives the run of a case in cases.py, by its name. Tests share it, and must not change it."""
    from tests.pipeline.standalone.cases import CASES, make_moved_run

    return cache(lambda name: make_moved_run(CASES[name], tmp_path_factory.mktemp(name)))
