import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.settings import CheckpointSettings, ResumeSettings
from runner.errors import UserError
from runner.runs.checkpoints.decision import CheckpointInfo, decide
from runner.runs.checkpoints.retention import expendable

with (Path(__file__).parent / "resume_cases.csv").open() as file:
    CASES = list(csv.DictReader(file))


def saved(epoch, batch=None, **fields):
    return CheckpointInfo(path=Path(f"{epoch}-{batch}"), epoch=epoch, batch=batch, **fields)


def choose(on_disk, load=None, training=True, weights=False, **options):
    return decide(
        training=training,
        resume=ResumeSettings(**options),
        max_epochs=5,
        on_disk=on_disk,
        load=load,
        has_weights=weights,
    )


def outcome(case):
    names = case["on_disk"].split()
    options = {k: int(case[k]) for k in ("start_epoch", "start_batch", "load_epoch") if case[k]}
    training = case["task"] == "train"
    try:
        start = choose(
            [saved(int(name.lstrip("p")), pretrain=int("p" in name)) for name in names],
            CheckpointInfo(path=Path("outside"), epoch=2) if case["load"] else None,
            training,
            bool(case["weights"]),
            **options,
        )
    except UserError:
        return "error", "", ""
    source = f"own {start.checkpoint.epoch}" if start.source == "own" else start.source
    return (source, str(start.epoch), str(start.batch)) if training else (source, "", "")


def test_every_row_of_the_table():
    assert len(CASES) == 960
    expected = [(case["source"], case["first_epoch"], case["first_batch"]) for case in CASES]
    assert [c for c, right in zip(CASES, expected, strict=True) if outcome(c) != right] == []


def test_a_checkpoint_inside_an_epoch_is_newer_than_the_epoch_before():
    start = choose([saved(2), saved(3, 7), saved(3, 4)])
    assert (start.epoch, start.batch, start.keeps_state) == (3, 7, True)


@pytest.mark.parametrize(("epoch", "kept"), [(1, False), (2, True), (3, True), (4, False)])
def test_state_carries_over_in_or_right_after_the_source_epoch(epoch, kept):
    assert choose([saved(2)], load_epoch=2, start_epoch=epoch).keeps_state is kept


def test_ignored_options_are_named():
    start = choose([saved(1), saved(2)], saved(9), weights=True, load_epoch=1)
    assert start.ignored == ("weights", "resume.load", "resume.load_epoch")


def test_a_missing_epoch_lists_those_on_disk():
    with pytest.raises(UserError, match=r"epoch 2\. Epochs on disk: 1, 3"):
        choose([saved(1), saved(3)], start_epoch=3)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=2, max_size=20, unique=True))
def test_retention_keeps_the_last_best_and_listed_epochs_and_no_more(scores):
    rules, on_disk = CheckpointSettings(keep_epochs=(1,)), []
    for epoch, score in enumerate(scores, start=1):
        for new in (
            saved(epoch, 1),
            saved(epoch, 2),
            saved(epoch, 3),
            saved(epoch, signed_score=score),
        ):
            on_disk.append(new)
            on_disk = [s for s in on_disk if s not in expendable(on_disk, rules)]
            assert new in on_disk
            assert len(on_disk) <= 7
    best = {scores.index(score) + 1 for score in sorted(scores)[-2:]}
    assert [s.epoch for s in on_disk] == sorted({1, len(scores) - 1, len(scores), *best})
