"""`optimization=fast` through the real command, mostly on a runtime whose times are known."""

import json
import os
import re
import shutil
import signal

import pytest
import torch
import yaml

import runner
from tests.command import TOY, Running, make_project, run
from tests.project import toy
from tests.report.page import Page

NETWORK = (*TOY, "+model.width=64", "+model.depth=2", "callbacks=[]")
CLOCKED = (*NETWORK, "exporter._target_=clocked.Clocked")
UNTRAINED = ("optimization=fast", "optimization.finetune.epochs=0")
FAST = (*CLOCKED, *UNTRAINED)
WITHIN = (*FAST, "optimization.max_drop=0.03")
FILE = "pair/model.graph"


def searched(ended):
    return json.loads((ended.directory / "optimization" / "search.json").read_text())


def recipe(ended):
    return yaml.safe_load((ended.directory / "optimization" / "recipe.yaml").read_text())


def run_recipe_of(ended):
    """The project's own configs take `--config-dir`, so the recipe joins them."""
    folder = ended.cwd / "my_conf" / "optimization"
    folder.mkdir(exist_ok=True)
    shutil.copy(ended.directory / "optimization" / "recipe.yaml", folder)
    return run(ended.cwd, *CLOCKED, "optimization=recipe")


def true_speedup(ended):
    """From the steps that the runtime takes, and not from any clock."""
    return (100 + (8 * 64 + 64 * 64 + 64 * 3) / 4) / int((ended.directory / FILE).read_text())


def drop(ended):
    result = ended.result
    return round(result["baseline"]["val_score"] - result["optimized"]["val_score"], 9)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("fast"))


@pytest.fixture(scope="module")
def first(home):
    return run(home, *WITHIN)


def test_the_file_is_faster_within_the_budget_and_the_record_agrees_with_it(first):
    check, record = first.result["search"], searched(first)
    assert check["met"] and drop(first) <= 0.03 and true_speedup(first) > 2
    assert check["speedup"] == first.result["exports"]["graph"]["speedup"]
    assert record["timing"]["file"] == FILE

    model = runner.load(first.directory / "model.safetensors", toy.network(64, 2))
    widths = {group["name"]: (group["before"], group["after"]) for group in record["widths"]}
    assert widths == {name: (64, len(model.get_submodule(name).weight)) for name in ("0", "4.0")}
    assert "The search narrowed 0 64 to" in first.output


def test_the_recipe_gives_the_same_file(first):
    again = run_recipe_of(first)
    assert again.directory != first.directory and again.packed == first.packed


def test_the_report_shows_score_against_speed_and_the_widths(home, first):
    run(home, "task=report")
    page = Page(home / "outputs" / "report.html")
    record = searched(first)
    assert f"Score against the speed of {FILE}" in page.text
    for point in record["curve"]:
        assert f"{point['val_score']:.4f} at {point['speedup']:.2f}x" in page.text
    bars = [attributes for tag, attributes in page.tags if tag == "progress"]
    for group in record["widths"]:
        assert {"value": str(group["after"]), "max": "64"} in bars
        assert group["after"] == 64 or f"64 → {group['after']}" in page.text


def test_a_speed_is_reached_or_refused_with_the_best(home, first):
    reached = run(home, *FAST, "optimization.min_speedup=1.5")
    assert 1.25 < true_speedup(reached) < 3 and reached.result["search"]["max_drop"] is None
    assert "Probing" not in reached.output

    refused = run(home, *FAST, "optimization.min_speedup=500", code=2)
    assert "optimization.min_speedup: 500 can't be met" in refused.output
    best = float(re.search(r"optimization\.min_speedup=(\d+\.\d+)", refused.output)[1])
    assert 4 < best < 15  # The runtime's fixed steps allow 13.
    (record,) = (
        path
        for path in home.glob("outputs/*/optimization/search.json")
        if json.loads(path.read_text())["budget"]["min_speedup"] == 500
    )
    assert [path.name for path in record.parent.iterdir()] == ["search.json"]


def test_fine_tuning_is_counted_on_and_checked(home, first):
    """This training is so brief that it needs no asking for."""
    tuned = run(home, *CLOCKED, "optimization=fast", "optimization.max_drop=0.03")
    assert "fine-tuned for 5 epoch(s)" in tuned.output and "fine-tuned" not in first.output
    (chosen,) = (point for point in searched(tuned)["curve"] if point["chosen"])
    assert chosen["finetuned"] and drop(tuned) <= 0.03
    assert recipe(tuned)["finetune"] == {"epochs": 5, "lr": 0.03, "distillation": 0.5}
    assert len(list((tuned.directory / "finetune").iterdir())) == 1
    assert run_recipe_of(tuned).packed == tuned.packed

    ruin = ("optimization.finetune.epochs=1", "optimization.finetune.lr=1000")
    ruined = run(home, *FAST, "optimization.min_speedup=1.5", *ruin)
    assert "Fine-tuning gained nothing" in ruined.output and "finetune" not in recipe(ruined)


def test_a_killed_search_repeats_no_race(project):
    running = Running(project, *WITHIN)
    running.wait_for("times as fast, has validation")
    os.kill(running.pid, signal.SIGKILL)
    killed = running.wait()
    assert killed.code == -signal.SIGKILL

    resumed = run(project, *WITHIN)
    assert resumed.result["stages"]["optimize"] == "resumed" and drop(resumed) <= 0.03
    measured = re.findall(r"^(?:With|A recipe) .*", killed.output, re.M)
    assert len(measured) >= 4 and all(line in resumed.output for line in measured)


def test_without_labels_it_keeps_the_agreement_and_the_users_rules(project):
    torch.save(toy.network(64, 2).state_dict(), project / "w.pt")
    data = ("data._target_=toy.Unlabelled", "weights=w.pt", "trainer.max_epochs=0")
    rule = "optimization.module_name_configs.0=null"
    ended = run(project, *FAST, *data, rule, "optimization.max_drop=0.1")
    assert ended.result["metric"] == "agreement" and drop(ended) <= 0.1
    assert [group["name"] for group in searched(ended)["widths"]] == ["4.0"]
    assert recipe(ended)["module_name_configs"]["0"] is None and true_speedup(ended) > 1.5


def test_a_model_that_cannot_be_traced_gets_the_other_methods(project):
    model = ("model._target_=clocked.ThroughNumpy", "exporter._target_=clocked.Clocked")
    ended = run(project, *TOY, *model, *UNTRAINED, "optimization.max_drop=0.05")
    assert "The search removes no channels" in ended.output and not searched(ended)["widths"]
    assert ended.result["modules"][0]["methods"] == ["quantize"]


def test_minimize_latency_goes_by_the_exported_file(home, first):
    few = "optimization.candidates.latency=[{quantize:{activation_bits:8}},{quantize:{bits:4}}]"
    goal = ("optimization=auto", "optimization.minimize=latency", "optimization.max_drop=0.03")
    ended = run(home, *CLOCKED, *goal, few)
    assert recipe(ended)["module_name_configs"]["4.0"] == {"quantize": {"activation_bits": 8}}
    assert true_speedup(ended) > 1.5 and not searched(ended)["widths"]
    (largest,) = (module for module in searched(ended)["modules"] if module["names"] == ["4.0"])
    times = {candidate["label"]: candidate["layer_ms"] for candidate in largest["candidates"]}
    assert 0 < times["quantize activation_bits=8"] < times["float"]


def test_the_onnx_file_is_the_one_that_is_raced(home):
    only_widths = "optimization.candidates.speed=[{slim:{}}]"
    words = (*NETWORK, "exporter=onnx", *UNTRAINED, "optimization.max_drop=1", only_widths)
    ended = run(home, *words)
    record = searched(ended)
    assert record["timing"]["file"] == "model.onnx"
    assert [group["after"] for group in record["widths"]] != [64, 64]
    assert ended.result["exports"]["onnx"]["bytes"] < ended.result["baseline"]["bytes"]


def test_an_exporter_without_a_runtime_is_refused_before_training(project):
    refused = run(project, *TOY, "exporter._target_=formats.Shelf", "optimization=fast", code=2)
    assert "can't be run here" in refused.output and not list(project.rglob("*.ckpt"))


@pytest.mark.optional
def test_the_first_run_gives_a_file_that_is_twice_as_fast(tmp_path):
    result = run(tmp_path, "optimization=fast").result
    assert result["search"]["met"] and result["exports"]["onnx"]["speedup"] >= 2
