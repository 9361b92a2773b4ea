"""One run of ours is one run of a tracker, through the real command."""

import csv
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.command import TOY, run

HERE = Path(__file__).parent
FINETUNING = ("optimization=prune", "optimization.finetune.epochs=1")
HOSTED = {"_target_": "mock_loggers.Hosted"}


@pytest.fixture(autouse=True)
def _mocks(project):
    shutil.copy(HERE / "mock_loggers.py", project)
    shutil.copy(HERE / "mock_wandb.py", project / "wandb.py")


def with_logger(project, node):
    (project / "my_conf/logger").mkdir(exist_ok=True)
    (project / "my_conf/logger/mine.yaml").write_text(yaml.safe_dump(node))
    return (*TOY, "logger=mine")


def kill(project, *arguments, moment="batch 15"):
    run(project, *arguments, code=-signal.SIGKILL, environment={"TROUBLE": f"{moment} SIGKILL"})


def calls(project, kind):
    path = project / "calls.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [call for call in map(json.loads, lines) if call["call"] == kind]


def latest_metrics(project):
    return {k: v for call in calls(project, "metrics") for k, v in call["metrics"].items()}


def test_one_run_across_stages_and_restarts(project):
    node = {"_target_": "mock_loggers.Subclass", "password": "hunter2"}
    command = (*with_logger(project, node), *FINETUNING, "exporter=onnx")
    run(project, *command, code=143, environment={"TROUBLE": "batch 5 SIGTERM"})
    kill(project, *command)
    ended = run(project, *command)
    assert "This run is finished" in run(project, *command).output

    builds = calls(project, "build")
    assert len(builds) == len({build["pid"] for build in builds}) == 3
    assert len({build["id"] for build in builds}) == 1
    assert [call["status"] for call in calls(project, "finalize")] == ["failed", "success"]
    config = calls(project, "config")[-1]["config"]
    assert config["optimizer"]["lr"] == 0.03
    assert "hunter2" not in json.dumps(config)

    metrics = latest_metrics(project)
    result = ended.result
    for name in ("score", "bytes", "latency_ms"):
        assert metrics[f"float/{name}"] == result["baseline"][name]
        assert metrics[f"onnx/{name}"] == result["exports"]["onnx"][name]
    assert metrics["onnx/speedup"] == result["exports"]["onnx"]["speedup"]
    assert metrics["packed/score"] == result["optimized"]["score"]
    assert metrics["packed/bytes"] == len(ended.packed)

    # The last value of each name is that of its own stage, so no later model has logged under it.
    with (ended.directory / "metrics.csv").open() as file:
        losses = {row["stage"]: row["val_loss"] for row in csv.DictReader(file) if row["val_loss"]}
    assert metrics["val_loss"] == float(losses["train"])
    assert metrics["finetune/val_loss"] == float(losses["finetune"])
    assert not [name for name in metrics if name.startswith("test_")]

    run(project, f"run={ended.directory}", "task=eval")
    assert latest_metrics(project)["eval/packed/score"] == result["optimized"]["score"]
    assert len({call["id"] for call in calls(project, "metrics")}) == 1


@pytest.mark.optional
def test_one_run_under_ddp(project):
    ddp = ("trainer=ddp", "trainer.accelerator=cpu", "trainer.max_epochs=1")
    run(project, *with_logger(project, HOSTED), *ddp)
    builds = calls(project, "build")
    # The first rank, and the run's own process.
    assert len(builds) == len({build["pid"] for build in builds}) == 2
    assert len({build["id"] for build in builds}) == 1
    assert {"val_loss", "packed/score"} <= latest_metrics(project).keys()


@pytest.mark.parametrize("fails", [["open"], ["config", "metrics", "finalize"]])
def test_a_failing_tracker_costs_one_warning(project, fails):
    plain = run(project, *TOY, *FINETUNING, "output_root=plain")
    ended = run(project, *with_logger(project, {**HOSTED, "fails": fails}), *FINETUNING)
    assert ended.output.count("the server is down") == 1
    assert ended.packed == plain.packed
    assert (ended.directory / "metrics.csv").read_text() == (
        plain.directory / "metrics.csv"
    ).read_text()


@pytest.mark.parametrize(
    ("node", "more", "message"),
    [
        (HOSTED, ["trainer.max_epoch=1"], "max_epochs"),
        ({"a": HOSTED, "b": {**HOSTED, "idd": 1}}, [], "logger.b.idd: "),
        ({"a": HOSTED, "b": {"save_dir": "x"}}, [], "logger.b._target_: is missing"),
        ({"save_dir": "x"}, [], "logger.save_dir: 'x' is no logger"),
        ({**HOSTED, "fails": ["build"]}, [], "the server is down"),
        ({"_target_": "toy.network"}, [], "is no Lightning logger"),
    ],
)
def test_a_refused_config_starts_no_run(project, node, more, message):
    assert message in run(project, *with_logger(project, node), *more, code=2).output
    assert not calls(project, "build")
    assert not list(project.rglob("*.ckpt"))


@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
def test_a_missing_package_says_how_to_install_it(project, tracker):
    (project / f"{tracker}.py").write_text("raise ModuleNotFoundError")
    refused = run(project, *TOY, f"logger={tracker}", code=2)
    assert f'pip install ".[{tracker}]"' in refused.output
    assert not list(project.glob("outputs/run-*"))


def test_named_loggers_of_lightning_keep_one_folder_and_their_rows(project):
    folder = "${hydra:runtime.output_dir}"
    loggers = "lightning.pytorch.loggers"
    node = {
        "csv": {"_target_": f"{loggers}.CSVLogger", "save_dir": folder, "name": "csv/"},
        "board": {"_target_": f"{loggers}.TensorBoardLogger", "save_dir": folder, "name": "board"},
        "off": None,
    }
    command = (*with_logger(project, node), "model._target_=toy.Lit", "objective.score=val/loss")
    kill(project, *command)
    ended = run(project, *command)

    assert (ended.directory / "metrics.csv").exists()
    (table,) = ended.directory.glob("csv/*/metrics.csv")
    with table.open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["val/hits"]] == [
            "10",
            "21",
            "32",
        ]
    (board,) = ended.directory.glob("board/*")
    events = EventAccumulator(str(board)).Reload()
    assert events.Scalars("packed/bytes")[0].value == len(ended.packed)
    assert yaml.safe_load((board / "hparams.yaml").read_text())["trainer"]["max_epochs"] == 3


def test_wandb_continues_its_run_and_finishes_it(project):
    command = (*TOY, "logger=wandb")
    kill(project, *command)
    ended = run(project, *command)
    first, second = calls(project, "init")
    assert first["id"]
    assert (second["id"], second["resume"]) == (first["id"], "allow")
    assert second["name"] == ended.directory.name
    assert [call["exit_code"] for call in calls(project, "finish")] == [0]
    assert calls(project, "config")[0]["config"]["seed"] == 0
    assert latest_metrics(project)["packed/bytes"] == len(ended.packed)


def query(store, statement):
    with closing(sqlite3.connect(store)) as connection:
        return connection.execute(statement).fetchall()


def test_mlflow_on_a_local_store(project):
    (project / "my_conf/optimization").mkdir()
    recipe = {"module_name_configs": {"*0": {"quantize": {"bits": 8}}}}
    (project / "my_conf/optimization/glob.yaml").write_text(yaml.safe_dump(recipe))
    command = (*TOY, "logger=mlflow", "optimization=glob")
    local = {"MLFLOW_TRACKING_URI": ""}
    store = project / "outputs/mlflow.db"

    run(project, *command, code=143, environment={**local, "TROUBLE": "batch 15 SIGTERM"})
    assert query(store, "select status from runs") == [("KILLED",)]
    ended = run(project, *command, "checkpoint.keep_last=3", environment=local)
    assert "failed" not in ended.output
    assert query(store, "select name, status from runs") == [(ended.directory.name, "FINISHED")]
    parameters = dict(query(store, "select key, value from params"))
    assert parameters["optimizer/lr"] == "0.03"
    assert parameters["optimization/module_name_configs/_0/quantize/bits"] == "8"
    assert ("changed/checkpoint/keep_last", "3") in query(store, "select key, value from tags")
    metrics = dict(query(store, "select key, value from latest_metrics"))
    assert metrics["float/score"] == ended.result["baseline"]["score"]
    assert metrics["packed/bytes"] == len(ended.packed)
    assert len(query(store, "select step from metrics where key = 'val_loss'")) == 3
    assert not (project / "mlruns").exists()

    # A store that has lost the run gets a new one.
    store.unlink()
    (ended.directory / "result.json").unlink()
    run(project, *command, environment=local)
    assert query(store, "select status from runs") == [("FINISHED",)]


def test_plugins_load_after_importlib_metadata_is_imported():
    script = (
        "import importlib_metadata\n"
        "from runner.registry import methods\n"
        "print(methods.get('prune').__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Prune\n"
