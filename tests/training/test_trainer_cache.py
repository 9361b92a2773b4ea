import logging

import pytest

from runner import TrainerArgumentsCache
from runner.errors import UserError


def built(**args):
    cache = TrainerArgumentsCache(**args)
    cache.is_trainer_args_identical = True
    return cache


def test_a_fresh_cache_requires_an_update():
    cache = TrainerArgumentsCache(max_epochs=1)
    assert not cache.is_trainer_args_identical
    assert cache.requires_update()


@pytest.mark.parametrize(
    ("args", "changed"),
    [
        ({}, False),
        ({"limit_train_batches": 1}, False),
        ({"limit_train_batches": None, "max_epochs": None}, False),
        ({"limit_train_batches": 1.0}, True),
        ({"limit_train_batches": True}, True),
        ({"max_epochs": 1}, True),
    ],
)
def test_what_counts_as_a_change(args, changed):
    assert built(limit_train_batches=1).requires_update(**args) is changed


def test_it_stays_stale_after_an_update_that_changed_something(caplog):
    cache = built(max_epochs=1)
    cache.update(max_epochs=1, max_steps=None)
    assert not cache.requires_update()
    with caplog.at_level(logging.INFO):
        cache.update(max_epochs=2)
    assert "max_epochs: 1 -> 2" in caplog.text
    assert cache.requires_update(max_epochs=2)
    assert cache.args == {"max_epochs": 2}


def test_unset():
    cache = built(max_epochs=1)
    cache.unset("max_steps")
    assert not cache.requires_update()
    cache.unset("max_epochs")
    assert cache.requires_update()
    assert cache.args == {}


def test_unknown_arguments_are_refused_with_the_nearest_name():
    for attempt in (TrainerArgumentsCache, built().update, built().requires_update):
        with pytest.raises(UserError, match=r'trainer\.max_epoch: .*"max_epochs"'):
            attempt(max_epoch=1)
    known = TrainerArgumentsCache.get_trainer_constructor_args()
    assert "precision" in known
    assert "self" not in known


def test_lists_are_copied_in_and_out():
    given = [object()]
    cache = built(callbacks=given)
    cache.args["callbacks"].append(1)
    assert not cache.requires_update(callbacks=given)
    given.append(2)
    assert len(cache.args["callbacks"]) == 1
