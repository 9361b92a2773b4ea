"""The config of an existing Hydra project composes as it is."""

import shutil
import sys
from datetime import datetime
from pathlib import Path

import pytest
from hydra.types import RunMode

import runner
from runner.config.settings import RUN_DIRECTORY, check, lookup, resolved
from runner.errors import UserError
from runner.hydra_app.compose import make_hydra
from runner.runs.locating import directory_for
from tests.command import run
from tests.plugins.data import tiny_hub

TEMPLATE = Path(__file__).parents[1] / "template_project"
RINGS = "model=rings data=rings"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(TEMPLATE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("PROJECT_ROOT", raising=False)
    return tmp_path


def compose(command):
    return resolved(runner.compose(command.split(), "configs"))


def compose_from(primary, command=""):
    loader = make_hydra(["configs"]).config_loader
    return resolved(loader.load_configuration(primary, command.split(), RunMode.RUN))


def write(path, text):
    file = Path("configs", path)
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)


def write_experiment(text):
    write("experiment/mine.yaml", f"# @package _global_\n{text}")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (RINGS, {"seed": 0, "trainer.default_root_dir": RUN_DIRECTORY, "tags": None}),
        (f"{RINGS} paths.data_dir=elsewhere", {"data.data_dir": "elsewhere"}),
        (f"{RINGS} callbacks=default", {"callbacks.early_stopping.monitor": "val/acc"}),
        (f"{RINGS} callbacks=none debug=null", {"callbacks": {}, "trainer.max_epochs": 6}),
        ("experiment=wide", {"seed": 11, "callbacks.logging": None, "logger.tensorboard": None}),
        ("experiment=wide logger=tensorboard tags=[a,b]", {"logger.tensorboard.name": "b"}),
        ("experiment=wide debug=default", {"trainer.max_epochs": 1, "callbacks": {}, "logger": {}}),
        ("+width=5 model.hidden=${width}", {"model.hidden": 5}),
        ("name=${hydra:job.name}-${hydra:runtime.choices.data}", {"name": "rings-digits"}),
        ("+g=model name='${hydra:runtime.choices.${g}}'", {"name": "cnn"}),
        ("+model.loud=${hydra:verbose}", {"model.loud": False}),
        ("+logger.csv.version=${now:%Y}", {"logger.csv.version": str(datetime.now().year)}),
    ],
)
def test_values(command, expected, caplog):
    config = compose(command)
    assert {key: lookup(config, key) for key in expected} == expected
    assert caplog.messages == []


def test_paths_follow_the_working_directory_and_the_environment(folder, monkeypatch):
    assert Path(compose(RINGS)["data"]["data_dir"]) == folder / "data"
    monkeypatch.setenv("PROJECT_ROOT", "/somewhere")
    assert compose(RINGS)["data"]["data_dir"] == "/somewhere/data/"


def test_the_local_group_is_laid_over_an_experiment():
    write("local/default.yaml", "# @package _global_\nseed: 3\n")
    assert compose("experiment=wide")["seed"] == 3


def test_the_projects_primary_config_does_not_move_a_run():
    shutil.rmtree("configs/trainer")
    shutil.rmtree("configs/logger")
    write("train.yaml", "defaults:\n  - model: rings\n  - net: ???\n  - gone: x\nseed: 4\n")
    alone = directory_for(check(resolved(runner.compose())))
    assert directory_for(check(compose(""))) == alone
    write("train.yaml", "- no config\n")
    assert directory_for(check(compose(""))) == alone


def test_a_named_primary_config_also_makes_its_choices():
    config = compose_from("train", "optimization=int4")
    check(config)
    assert config["model"]["net"]["width"] == 32
    assert list(config["callbacks"]) == ["model_checkpoint", "early_stopping"]
    assert config["optimization"] == compose("optimization=int4")["optimization"]
    assert compose_from("train", "experiment=wide")["seed"] == 11


def test_a_primary_config_for_the_runner_is_taken_as_it_is():
    write("mine.yaml", "defaults: [runner, _self_]\nsed: 1\n")
    with pytest.raises(UserError, match='Did you mean "seed"'):
        check(compose_from("mine", "+paths=default"))
    write("bare.yaml", "defaults:\n  - model: mlp\n  - data: digits\n  - optimizer: sgd\n")
    assert list(compose_from("bare")) == ["model", "data", "optimizer"]


@pytest.mark.parametrize(("key", "meant"), [("sed", "seed"), ("optimisation", "optimization")])
def test_a_misspelt_key_in_a_file_is_refused(key, meant):
    write_experiment(f"{key}: 1\n")
    with pytest.raises(UserError, match=f'{key}: unknown key. Did you mean "{meant}"'):
        compose("experiment=mine")


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("experiment=mine", "epochs: not used"),
        ("ckpt_path=last.ckpt train=false", "ckpt_path=last.ckpt train=false: not used"),
        ("name=${now:%H%M}", "name: the value follows the time"),
        ("paths.data_dir=d${now:%S} data=rings", "data.data_dir: the value follows the time"),
        ("experiment=tagged", "model.tag: the value follows"),
        ("hydra.run.dir=${paths.log_dir}/${now:%S}", "hydra.run.dir: the value follows the time"),
    ],
)
def test_warnings(command, warning, caplog):
    write_experiment("epochs: 5\n")
    write("experiment/tagged.yaml", "# @package model\ntag: ${hydra:job.override_dirname}\n")
    compose(command)
    (message,) = caplog.messages
    assert message.startswith(warning)


def test_a_jobs_number_may_not_decide_its_result():
    with pytest.raises(UserError, match="Sweep over seed itself"):
        compose("seed=${hydra:job.num}")


def test_all_missing_values_come_in_one_message():
    write_experiment(
        "model:\n  a: ???\n  b: [1, '${nowhere.b}']\n  c: ${oc.env:NO_SUCH_VARIABLE}\n"
        "  d: ${paths.cache}\npaths:\n  cache: ???\n  unread: ???\n"
    )
    with pytest.raises(UserError) as error:
        compose("experiment=mine callbacks=early_stopping")
    lines = dict(line.split(": ", 1) for line in str(error.value).splitlines())
    assert "Set it with model.a=" in lines.pop("model.a")
    assert "nowhere.b" in lines.pop("model.b.1")
    assert "environment variable NO_SUCH_VARIABLE" in lines.pop("model.c")
    assert "Set it with paths.cache=" in lines.pop("model.d")
    assert list(lines) == ["callbacks.early_stopping.monitor"]


@pytest.mark.parametrize("spelling", ["'~/tiny'", "./tiny hydra.job.chdir=true"])
def test_a_models_folder_is_found(folder, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(folder))
    (folder / "tiny").mkdir()
    config = compose(f"model=hf_causal_lm data=text model.name={spelling}")
    assert config["model"]["name"] == config["data"]["pretrained"] == str(folder / "tiny")


def test_a_model_in_a_relative_folder_runs_when_hydra_changes_directory(folder):
    tiny_hub.language_model(folder / "tiny")
    (folder / "words.txt").write_text("a very good film " * 200)
    command = (
        "model=hf_causal_lm model.name=./tiny data=text data.path=words.txt data.length=8 "
        "trainer.max_epochs=0 exporter=none runtime.mode=default hydra.job.chdir=true"
    )
    assert run(folder, *command.split()).result["metric"] == "perplexity"
    assert len(list(folder.glob("**/run.json"))) == 1


def test_a_hub_name_is_no_path():
    config = compose("model=hf_causal_lm model.name=some/model hydra.job.chdir=true")
    assert config["model"]["name"] == "some/model"
