"""Batches reach the device through the user's hooks. Those in hooked.py check their own order."""

import csv

import pytest

from tests.devices.hooked import points
from tests.devices.runs import places, run


def arguments(folder, model, data):
    conf = folder / "conf"
    for group, name in (("model", model), ("data", data)):
        (conf / group).mkdir(parents=True)
        (conf / group / "mine.yaml").write_text(f"_target_: tests.devices.hooked.{name}\n")
    chosen = ("model=mine", "data=mine" if data else "data=from_model")
    quick = ("trainer.max_epochs=3", "optimizer.lr=0.05", "runtime.mode=default")
    return ("--config-dir", "conf", *chosen, *quick)


SEARCH = ("optimization=auto", "optimization.candidates.size=[{quantize: {}}]", "exporter=none")
DISTIL = ("optimization=int4_qat", "optimization.finetune.distillation=0.5", "exporter=none")


@pytest.mark.parametrize(
    ("kind", "model", "data", "options"),
    [
        ("cuda", "Plain", "Data", ()),
        ("mps", "Unpacking", "Data", SEARCH),
        ("cuda", "Unpacking", "DataThatOnlyMoves", DISTIL),
        ("mps", "SelfContained", None, ("exporter=none",)),
    ],
)
def test_each_hook_runs_once_and_in_order(tmp_path, kind, model, data, options):
    ended = run(tmp_path, kind, *arguments(tmp_path, model, data), *options)
    score = ended.result["optimized"]["score"]
    assert score > 0.7
    assert places(tmp_path)["calibration"] == {kind}
    assert not [entry for entry in ended.result["exports"].values() if "error" in entry]

    (tmp_path / "hooks.txt").unlink()
    run(tmp_path, kind, "--config-dir", "conf", f"run={ended.directory}", "task=predict")
    assert (tmp_path / "hooks.txt").read_text().split().count(kind) == 3
    with (ended.directory / "predictions.csv").open() as file:
        predicted = [int(row["label"]) for row in csv.DictReader(file)]
    hits = sum(a == b for a, b in zip(predicted, points(48, 2)[1].tolist(), strict=True))
    assert hits / 48 == pytest.approx(score)
