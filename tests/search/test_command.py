"""`optimization=auto` through the real command."""

import json
import os
import re
import signal

import numpy as np
import pytest
import torch
from scipy import stats

import runner
from runner_plugins.data.digits import Digits
from tests.command import QUICK, TOY, Running, run

FEW = (
    "optimization.candidates.size=[{quantize:{bits:2}},{quantize:{bits:4,algorithm:gptq}},"
    "{palettize:{bits:3}},{quantize:{bits:8}}]"
)
AUTO = ("optimization=auto", FEW)
DIGITS = (*QUICK, "callbacks=[]")


def searched(ended):
    return json.loads((ended.directory / "optimization" / "search.json").read_text())


def drop(result):
    change = result["baseline"]["val_score"] - result["optimized"]["val_score"]
    return round(change if result["mode"] == "max" else -change, 9)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("search")


@pytest.fixture(scope="module")
def first(home):
    return run(home, *DIGITS, *AUTO, "optimization.max_drop=0.02")


def test_the_budget_holds_and_the_record_agrees_with_the_file(first):
    result, record = first.result, searched(first)
    assert drop(result) <= 0.02 and result["search"]["met"] and record["met"]
    (chosen,) = (point for point in record["curve"] if point["chosen"])
    assert chosen["bytes"] == len(first.packed) < result["baseline"]["bytes"] / 2
    assert chosen["val_score"] == result["optimized"]["val_score"]
    rules = [module["candidates"][module["chosen"]]["rule"] for module in record["modules"]]
    assert [row["methods"] for row in result["modules"]] == [list(rule or {}) for rule in rules]
    assert "(a drop of 0.02) holds" in first.output


def test_the_margin_and_the_confidence_follow_from_the_samples_that_changed(home, first):
    record, check = searched(first), first.result["search"]
    digits = Digits().load().val
    x, y = map(torch.stack, zip(*(map(torch.as_tensor, pair) for pair in digits), strict=True))
    plain = run(home, *DIGITS, "optimization=none")
    before, after = (runner.load(one.directory)(x).argmax(1) == y for one in (plain, first))
    error = stats.sem(before.numpy().astype(int) - after.numpy())
    assert check["noise"] == pytest.approx(max(error, 1.5 / len(y)))
    assert record["margin"] == pytest.approx(stats.norm.ppf(0.9) * check["noise"])
    assert drop(first.result) + record["margin"] <= 0.02
    assert 0.9 <= check["confidence"] <= stats.norm.cdf(0.02, check["drop"], check["noise"]) + 1e-9
    assert re.search(r"the drop holds with 9\d% confidence", first.output)
    assert "too small" not in first.output


def test_a_budget_below_the_noise_is_searched_and_said_to_be_unsure(home, first):
    ended = run(home, *DIGITS, *AUTO, "optimization.max_drop=0.002")
    assert len(ended.packed) < ended.result["baseline"]["bytes"] / 2
    assert searched(ended)["margin"] == pytest.approx(0.0015)
    assert ended.result["search"]["confidence"] < 0.9 and "set is too small" in ended.output


def test_an_even_chance_leaves_no_margin(home, first):
    ended = run(home, *DIGITS, *AUTO, "optimization.max_drop=0.02", "optimization.confidence=0.5")
    assert searched(ended)["margin"] == 0 and len(ended.packed) <= len(first.packed)


def test_the_recipe_gives_the_same_file(home, first):
    again = run(home, "--config-dir", first.directory, *DIGITS, "optimization=recipe")
    assert again.directory != first.directory and again.packed == first.packed


def test_the_built_in_steps_beat_a_few_widths_and_export(home, first):
    ended = run(home, *DIGITS, "optimization=auto", "optimization.max_drop=0.02", "exporter=onnx")
    result = ended.result
    assert result["search"]["met"] and len(ended.packed) < 0.8 * len(first.packed)
    assert "algorithm: rate" in (ended.directory / "optimization" / "recipe.yaml").read_text()
    assert result["exports"]["onnx"]["score"] == pytest.approx(result["optimized"]["score"])
    ratio = result["exports"]["onnx"]["bytes"] / len(ended.packed)
    assert f"no entropy coding, and is {ratio:.1f} times as large" in ended.output


def test_bytes_are_met_on_disk_or_refused_with_the_nearest(home, first):
    refused = run(home, *DIGITS, *AUTO, "optimization.max_bytes=100", code=2)
    assert "can't be met" in refused.output and "Measuring" not in refused.output
    assert not list(refused.cwd.glob("outputs/*/optimization/.trials"))
    (record,) = (
        p for p in home.glob("outputs/*/*/search.json") if '"max_bytes": 100,' in p.read_text()
    )
    assert not json.loads(record.read_text())["met"]
    assert [path.name for path in record.parent.iterdir()] == ["search.json"]
    assert not list(record.parents[1].glob("model.*"))

    nearest = int(re.search(r"optimization\.max_bytes=(\d+)", refused.output)[1])
    assert len(run(home, *DIGITS, *AUTO, f"optimization.max_bytes={nearest}").packed) == nearest
    roomy = run(home, *DIGITS, *AUTO, f"optimization.max_bytes={nearest + 700}")
    assert nearest < len(roomy.packed) <= nearest + 700


def test_own_rules_stay_and_can_make_a_drop_impossible(home, first):
    rule = "optimization.module_name_configs.head"
    kept = run(home, *DIGITS, *AUTO, f"{rule}=null")
    assert [bool(row["methods"]) for row in kept.result["modules"]] == [True, False]
    assert drop(kept.result) <= 0.01 * kept.result["baseline"]["val_score"]
    refused = run(home, *DIGITS, *AUTO, f"{rule}.prune.sparsity=0.99", code=2)
    assert re.search(r"can't be met.* optimization.max_drop=0\.\d+", refused.output)


def test_fine_tuning_follows_and_never_breaks_the_budget(home, first):
    tuning = (*AUTO, "optimization.max_drop=0.02", "optimization.finetune.epochs=1")
    tuned = run(home, *DIGITS, *tuning)
    assert tuned.packed != first.packed and drop(tuned.result) <= 0.02
    again = run(home, "--config-dir", tuned.directory, *DIGITS, "optimization=recipe")
    assert again.packed == tuned.packed

    ruined = run(home, *DIGITS, *tuning, "optimization.finetune.lr=30")
    assert ruined.packed == first.packed and "Fine-tuning broke the budget" in ruined.output
    assert "finetune" not in (ruined.directory / "optimization" / "recipe.yaml").read_text()


def test_a_killed_search_goes_on_to_the_same_file(tmp_path, first):
    arguments = (*DIGITS, *AUTO, "optimization.max_drop=0.02")
    running = Running(tmp_path, *arguments)
    running.wait_for(lambda: list(tmp_path.glob("outputs/.searches/*/*.json")))
    os.kill(running.pid, signal.SIGKILL)
    assert running.wait().code == -signal.SIGKILL
    resumed = run(tmp_path, *arguments)
    assert "Reusing the sensitivities" in resumed.output and resumed.packed == first.packed
    assert resumed.result["stages"]["optimize"] == "resumed"


def test_parallel_budgets_measure_once(tmp_path):
    jobs = [Running(tmp_path, *DIGITS, *AUTO, f"optimization.max_drop={d}") for d in (0.01, 0.5)]
    tight, loose = (job.wait() for job in jobs)
    assert (tight.output + loose.output).count("under 4 candidates") == 1
    assert len(loose.packed) < len(tight.packed)


def test_the_test_split_does_not_steer_the_search(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 8)).astype("float32")
    y, files = x[:, :3].argmax(1), []
    for sign in (1, -1):
        parts = {"train": (x[:256], y[:256]), "val": (x[256:], y[256:]), "test": (sign * x, y)}
        arrays = {
            f"{n}_{k}": a for k, pair in parts.items() for n, a in zip("xy", pair, strict=True)
        }
        np.savez(tmp_path / "d.npz", **arrays)
        files.append(run(tmp_path, *DIGITS, *AUTO, "data=npz", "data.path=d.npz").packed)
    assert files[0] == files[1]


@pytest.mark.parametrize(
    "arguments",
    [
        ("model._target_=toy.Lit", "objective.score=loss"),
        ("model=mlp", "model.hidden=[32]", "+data.form=value"),
    ],
    ids=["own module", "regression"],
)
def test_scores_where_lower_is_better(project, arguments):
    ended = run(project, *TOY, *arguments, *AUTO, "optimization.max_drop=0.01")
    assert ended.result["mode"] == "min" and drop(ended.result) <= 0.01
    assert any(
        point["val_score"] != ended.result["baseline"]["val_score"]
        for point in searched(ended)["curve"]
    )


def test_latency_is_minimized_from_stored_timings(home, first):
    goal = ("optimization=auto", "optimization.minimize=latency")
    few = "optimization.candidates.latency=[{quantize:{activation_bits:8}},{quantize:{bits:4}}]"
    one, two = (run(home, *DIGITS, *goal, few, f"optimization.max_drop={d}") for d in (0.8, 0.9))
    assert searched(one)["modules"] == searched(two)["modules"]
    for module in searched(one)["modules"]:
        times = [candidate["layer_ms"] for candidate in module["candidates"]]
        assert 0 < times[module["chosen"]] <= 1.03 * min(times)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimization.max_drop=-0.01", "optimization.max_drop"),
        ("trainer.limit_val_batches=0", "validation data"),
        ("optimization.confidence=0.8 optimization.max_bytes=9000", "applies to a drop"),
        ("optimization.confidence=90", "optimization.confidence.*below 1"),
        ("optimization.module_type_configs.Linear=null", "nothing to choose"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, override, message):
    assert re.search(message, run(tmp_path, *DIGITS, *AUTO, *override.split(), code=2).output)
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_plan_says_that_the_search_is_still_to_come(tmp_path):
    output = run(tmp_path, *DIGITS, *AUTO, "task=plan").output
    assert "among 4 candidates" in output and not list(tmp_path.rglob("*.ckpt"))
