"""Every override is applied, refused with a fix, or named in a warning."""

import shutil
import sys

import pytest
from omegaconf import OmegaConf

import runner
from runner.config.settings import lookup, resolved
from runner.errors import UserError
from tests.command import TOY, make_project, run

# The run in `made` was trained with these, so its config has keys that the default one lacks.
TRAINING = (
    "experiment=toy model=mlp model.hidden=[8] data=digits trainer.max_epochs=1 "
    "trainer.limit_train_batches=2"
)
EVAL = "run=made task=eval"
NO_TRAINING = "trainer.max_epochs=0"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = make_project(tmp_path_factory.mktemp("trained"))
    ended = run(folder, "--config-dir", "my_conf", *TRAINING.split(), "fresh=true")
    shutil.copytree(ended.directory, folder / "made")
    (folder / "other.pt").write_bytes(b"other")
    (folder / "my_conf/experiment/longer.yaml").write_text(
        "# @package _global_\ntrainer: {max_epochs: 10}\n"
    )
    return folder


@pytest.fixture
def compose(trained, monkeypatch, caplog):
    monkeypatch.chdir(trained)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def config_and_warnings(command):
        caplog.clear()
        return resolved(runner.compose(command.split(), "my_conf")), caplog.messages

    return config_and_warnings


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run=made", {"model.hidden": [8], "trainer.max_epochs": 1, "fresh": False}),
        ("run=made experiment=longer", {"trainer.max_epochs": 10, "model.hidden": [8]}),
        ("run=made experiment=longer trainer.max_epochs=4", {"trainer.max_epochs": 4}),
        ("run=made experiment=growing task=plan", {"name": "growing"}),
        ("run=made optimization=int4", {"optimization.global_config.quantize.bits": 4}),
        ("run=made scheduler=plateau", {"scheduler.patience": 2, "scheduler.max_lr": None}),
        ("run=made callbacks=[]", {"callbacks": {}}),
        ("run=made ~callbacks.trouble", {"callbacks.trouble": None}),
        ("run=made ~trainer.limit_train_batches", {"trainer.limit_train_batches": None}),
        ("run=made +trainer.limit_train_batches=3", {"trainer.limit_train_batches": 3}),
        ("run=made trainer={max_epochs:2}", {"trainer.max_epochs": 2, "trainer.devices": 1}),
        (f"{EVAL} model.hidden=[4]", {"model.hidden": [4]}),
        (f"{EVAL} data=toy", {"data": {"_target_": "toy.Data"}}),
        (f"{EVAL} data.batch_size=4 trainer.limit_test_batches=1", {"data.batch_size": 4}),
        (f"{EVAL} resume.load_epoch=1 objective.score=loss", {"resume.load_epoch": 1}),
        ("run=made task=export exporter=onnx calibration.batches=2", {"calibration.batches": 2}),
        ("run=made task=predict predict.output=p.csv", {"predict.output": "p.csv"}),
        ("run=made task=benchmark benchmark.threads=2 runtime.mode=cpu", {"runtime.mode": "cpu"}),
        ("data=from_model data.batch_size=4", {"data.batch_size": 4}),
        ("data=from_model data.width=4 model.hidden=${data.width}", {"model.hidden": 4}),
        ("~optimization", {"optimization": None}),
        ("task=plan experiment=toy optimization=int4 name=a", {"name": "a"}),
        (f"{NO_TRAINING} optimization=int4_qat optimizer.lr=0.1", {"optimizer.lr": 0.1}),
        ("task=eval seed=1 optimizer.lr=0.1 weights=other.pt", {"weights": "other.pt"}),
    ],
)
def test_applied_without_a_warning(compose, command, expected):
    config, warnings = compose(command)
    assert {key: lookup(config, key) for key in expected} == expected
    assert warnings == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{EVAL} weights=other.pt", 'uses the model in made, not "other.pt"'),
        ("run=made task=export weights=other.pt", "Leave out weights"),
        (f"{EVAL} optimization=int4", "another recipe"),
        (f"{EVAL} +optimization.module_name_configs.head=null", "another recipe"),
        (f"{EVAL} experiment=binary", "another recipe"),
        (f"{EVAL} experiment=toy", "experiment=toy: it sets model._target_ to toy.network"),
        (f"{EVAL} model.channels=[4]", "model.channels: unknown key"),
        (f"{EVAL} model.hiden=[4]", 'Did you mean "hidden"'),
        (f"{EVAL} +foo=1", "foo: unknown key"),
        ("run=made hydra.run.dir=elsewhere", "both name the run directory"),
        ("+foo=1", "foo: unknown key"),
        ("+predict.inptu=a", 'Did you mean "input"'),
        ("objective.scor=a", 'Did you mean "score"'),
        ("~model", "model: is missing"),
        ("~foo", "does not exist"),
        ("data=from_model data.batchsize=4", 'Did you mean "batch_size"'),
        ("data=from_model data.path=other.pt", "set its arguments under model"),
    ],
)
def test_refused(compose, command, message):
    with pytest.raises(UserError) as error:
        compose(command)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        ("", "predict.input=a predict.output=b.csv"),
        ("", "hydra.sweeper.max_batch_size=2"),
        ("", "optimization.finetune.lr=0.1"),
        ("scheduler=none", "scheduler.T_max=3"),
        ("exporter=none", "+exporter.opset=3"),
        ("data=from_model", "data.num_workers=2"),
        (NO_TRAINING, "optimizer.lr=0.1 scheduler=cosine compile=true checkpoint.keep_last=3"),
        ("run=made", "name=other"),
        ("task=plan", "trainer.max_epochs=3 benchmark.threads=2 predict.input=a"),
        ("task=report output_root=outputs", "model=mlp seed=1 run=made"),
        (f"{TRAINING} task=eval", "checkpoint.keep_last=3"),
        (f"{TRAINING} task=eval", "benchmark.threads=2"),
        (EVAL, "optimizer.lr=0.1 seed=1 trainer.max_epochs=7 ~scheduler"),
        (EVAL, "exporter=onnx benchmark.threads=2 predict.output=p.csv resume.start_epoch=2"),
        (EVAL, "experiment=longer optimization=none"),
        ("run=made task=export", "trainer.accelerator=cpu"),
        ("run=made task=benchmark", "logger=none"),
    ],
)
def test_named_in_one_warning(compose, command, unused):
    (warning,) = compose(f"{command} {unused}")[1]
    assert warning.startswith(f"{unused}: not used, because ")


@pytest.mark.parametrize("task", ["export", "benchmark", "plan"])
def test_free_axes_count_for_every_task_that_looks_at_them(compose, task):
    assert compose(f"run=made task={task} export.free_axes=all")[1] == []


def test_an_experiment_on_a_finished_model_leaves_the_saved_values(compose):
    assert compose(f"{EVAL} experiment=longer")[0]["trainer"]["max_epochs"] == 1


def test_the_runs_own_weights_are_taken_under_another_name(compose, trained, tmp_path):
    shutil.copytree(trained / "made", tmp_path / "run")
    saved = OmegaConf.load(tmp_path / "run/config.yaml")
    saved.weights = str(shutil.copy(trained / "other.pt", tmp_path / "copy.pt"))
    OmegaConf.save(saved, tmp_path / "run/config.yaml")
    command = f"run={tmp_path / 'run'} task=eval weights=other.pt"
    assert compose(command)[1][0].startswith("weights=other.pt: not used")
    (tmp_path / "copy.pt").write_bytes(b"third")
    with pytest.raises(UserError, match="Leave out weights"):
        compose(command)


def test_an_empty_saved_config_gets_a_message(compose, trained, tmp_path):
    shutil.copytree(trained / "made", tmp_path / "run")
    (tmp_path / "run/config.yaml").write_text("")
    with pytest.raises(UserError, match=r"config\.yaml is damaged"):
        compose(f"run={tmp_path / 'run'} task=eval")


def test_a_training_command_repeated_on_its_run_scores_it_and_warns(trained):
    alone = run(trained, *EVAL.split())
    scores = (trained / "made/eval.json").read_text()
    (trained / "made/eval.json").unlink()
    repeated = run(trained, "--config-dir", "my_conf", *TRAINING.split(), *EVAL.split())
    assert "Warning" not in alone.output
    assert "Warning: experiment=toy trainer.max_epochs=1" in repeated.output
    assert (trained / "made/eval.json").read_text() == scores


def test_a_sweep_warns_once(trained):
    command = (*TRAINING.split(), "task=plan", "seed=1", "optimization=int8,int4")
    output = run(trained, "-m", "--config-dir", "my_conf", *command).output
    assert output.count("seed=1: not used") == 1


def test_keys_that_a_lightning_module_leaves_unused_are_named(project):
    output = run(
        project,
        *TOY,
        "model._target_=toy.Lit",
        "trainer.max_epochs=1",
        "optimizer.lr=0.5",
        "scheduler=cosine",
        "objective.loss._target_=torch.nn.MSELoss",
        "objective.target=y",
    ).output
    for unused in ("optimizer.lr=0.5 scheduler=cosine", "objective.loss", "objective.target"):
        assert f"Warning: {unused}: not used" in output
