"""Runs that a release stored still open. The samples are never made anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from safetensors.torch import load_file

import runner
from runner.search import config as search_config
from runner_plugins.models.mlp import MLP
from tests.command import run
from tests.release import commands

SAMPLES = Path(__file__).parents[1] / "samples"


def lay_out(sample, folder):
    return Path(shutil.copytree(SAMPLES / sample, folder / "outputs"))


def read_json(path):
    return json.loads(path.read_text())


def released_preset(outputs):
    """Return a config folder whose `optimization=auto` is that of the stored search."""
    [config] = outputs.glob("auto-*/config.yaml")
    preset = outputs.parent / "released" / "optimization" / "auto.yaml"
    preset.parent.mkdir(parents=True)
    preset.write_text(yaml.safe_dump(yaml.safe_load(config.read_text())["optimization"]))
    return preset.parents[1]


def assert_weights_of_the_uninterrupted_run(ended, name):
    """Another CPU adds in another order, which may also round a rare weight to the next code."""
    expected = load_file(SAMPLES / "weights-1" / f"{name}.safetensors")
    model = runner.load(ended.directory / "model.safetensors", MLP((1, 8, 8), 10, hidden=[8]))
    assert model.state_dict().keys() == expected.keys()
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):
            torch.testing.assert_close(tensor, expected[key], rtol=0, atol=2e-5)
        else:
            # A scale is a float16, whose last digit is a thousandth.
            differs = ~torch.isclose(tensor, expected[key], rtol=1e-3, atol=0)
            assert differs.sum() <= 2, key


def test_a_finished_run_is_found_and_its_model_gives_its_score(tmp_path):
    outputs = lay_out("runs-1", tmp_path)
    ended = run(tmp_path, *commands.FINISHED)
    assert "This run is finished" in ended.output
    output = run(tmp_path, f"run={ended.directory}", "task=eval").output
    assert f"{ended.result['optimized']['score']:.4f}" in output
    run(tmp_path, "task=report")
    assert ended.directory.name in (outputs / "report.csv").read_text()


def test_an_interrupted_run_goes_on(tmp_path):
    lay_out("runs-1", tmp_path)
    ended = run(tmp_path, *commands.INTERRUPTED)
    assert "at epoch 2, batch 9" in ended.output
    assert ended.result["stages"]["train"] == "resumed"
    assert_weights_of_the_uninterrupted_run(ended, "interrupted")


def test_a_run_interrupted_in_fine_tuning_goes_on(tmp_path):
    lay_out("finetuning-1", tmp_path)
    ended = run(tmp_path, *commands.FINETUNING)
    assert "at epoch 2, batch 9" in ended.output
    assert ended.result["stages"] == {"train": "reused", "optimize": "resumed"}
    assert_weights_of_the_uninterrupted_run(ended, "finetuning")


def test_a_finished_search_is_found_and_reported(tmp_path):
    outputs = lay_out("auto-1", tmp_path)
    [stored] = outputs.glob("auto-*")
    search = read_json(stored / "optimization/search.json")
    ended = run(tmp_path, *commands.AUTO, commands.FIRST_BUDGET)
    assert "This run is finished" in ended.output and ended.directory == stored

    run(tmp_path, "task=report")
    assert f"{stored.name},finished" in (outputs / "report.csv").read_text()
    page = (outputs / "report.html").read_text()
    for module in search["modules"]:
        assert module["candidates"][module["chosen"]]["label"] in page


def test_an_unfinished_search_goes_on_with_its_own_candidates(tmp_path):
    [stored] = lay_out("auto-1", tmp_path).glob("auto-*")
    recipe = yaml.safe_load((stored / "optimization/recipe.yaml").read_text())
    for name in ("result.json", "model.safetensors", "optimization/recipe.yaml"):
        (stored / name).unlink()
    ended = run(tmp_path, *commands.AUTO, commands.FIRST_BUDGET)
    assert ended.directory == stored
    assert ended.result["stages"] == {"train": "reused", "optimize": "resumed"}
    assert yaml.safe_load((stored / "optimization/recipe.yaml").read_text()) == recipe


def test_only_the_command_of_a_stored_search_gets_its_candidates(tmp_path):
    outputs = lay_out("auto-1", tmp_path)

    def has_steps(*words):
        config = runner.compose([*commands.AUTO, f"output_root={outputs}", *words])
        return "step" in config.optimization.candidates.size[0].quantize

    assert not has_steps(commands.FIRST_BUDGET)
    assert has_steps(commands.FIRST_BUDGET, "fresh=true")
    assert has_steps(commands.OTHER_BUDGET)


def test_a_stored_search_with_the_users_candidates_leaves_no_margin(tmp_path):
    words = (*commands.AUTO, "optimization.candidates.size=[{quantize:{bits:4}}]")
    saved = run(tmp_path, *words).directory / "config.yaml"

    def confidence(*more):
        config = runner.compose([*words, f"output_root={tmp_path / 'outputs'}", *more])
        return search_config.read(OmegaConf.to_container(config.optimization))[1].wanted_confidence

    assert confidence() == 0.9
    saved.write_text(saved.read_text().replace("  confidence: null\n", ""))
    assert confidence() == 0.5
    assert confidence("optimization.max_drop=0.5") == confidence("fresh=true") == 0.9


def test_another_budget_reuses_the_stored_sensitivities(tmp_path):
    outputs = lay_out("auto-1", tmp_path)
    [stored] = outputs.glob("auto-*/optimization/search.json")
    folder = f"--config-dir={released_preset(outputs)}"
    ended = run(tmp_path, folder, *commands.AUTO, commands.OTHER_BUDGET)
    assert "Reusing the sensitivities of 2 module(s)" in ended.output
    assert ended.result["stages"]["train"] == "reused"
    # No second cache beside the stored one, under another key.
    assert len(list(outputs.glob(".searches/*"))) == 1

    found = ended.directory / "optimization"
    modules = zip(
        read_json(found / "search.json")["modules"], read_json(stored)["modules"], strict=True
    )
    for new, old in modules:
        assert [c["divergence"] for c in new["candidates"]] == [
            c["divergence"] for c in old["candidates"]
        ]
    recipe = yaml.safe_load((found / "recipe.yaml").read_text())
    assert recipe == read_json(SAMPLES / "auto-1.other-recipe.json")


def test_a_study_goes_on_without_repeating_its_trials(tmp_path):
    optuna = pytest.importorskip("optuna")
    outputs = lay_out("study-1", tmp_path)
    # The sample has the first three of these trials, without their run directories.
    *stored, fourth = read_json(SAMPLES / "study-1.trials.json")
    run(tmp_path, *commands.STUDY, "hydra.sweeper.n_trials=4")

    # Without a name, this also refuses a database with a second study.
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{outputs}/optuna.db")
    *old, new = study.trials
    assert [(t.params, t.values) for t in old] == [(t["params"], t["values"]) for t in stored]
    assert new.state == optuna.trial.TrialState.COMPLETE
    assert new.params == pytest.approx(fourth["params"])
    assert [path.name for path in outputs.glob("study-*")] == [new.user_attrs["directory"]]


def test_a_study_of_the_released_preset_keeps_its_trials(tmp_path):
    optuna = pytest.importorskip("optuna")
    outputs = lay_out("auto-1", tmp_path)
    study = ("-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", *commands.AUTO)
    words = (*study, commands.OTHER_BUDGET, "calibration.batches=choice(2,3)")
    run(tmp_path, f"--config-dir={released_preset(outputs)}", *words)
    run(tmp_path, *words)
    assert (
        len(optuna.load_study(study_name=None, storage=f"sqlite:///{outputs}/optuna.db").trials)
        == 1
    )
