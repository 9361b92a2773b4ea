"""The main job and the other tasks, checked against the files that they leave."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save as as_safetensors

import runner
from runner.runs.contention import NOTE, at_work
from runner_plugins.data.digits import Digits
from runner_plugins.models.cnn import CNN
from tests.command import QUICK, TOY, run

MAIN = ("trainer.max_epochs=2",)


@pytest.fixture(scope="module")
def main(tmp_path_factory):
    return run(tmp_path_factory.mktemp("main"), *MAIN)


@pytest.fixture(scope="module")
def digits():
    test = Digits().load().test
    return test.fetch(torch.arange(len(test)))


def cold(cwd, *arguments):
    """The command in a new interpreter; also the heavy packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "runner", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    return done, imported & {"torch", "lightning"}


def test_the_result_is_true_of_the_files(main, digits):
    result, directory, (x, y) = main.result, main.directory, digits
    model = runner.compose().model
    fresh = CNN(
        (1, 8, 8), 10, **{key: model[key] for key in model if model[key] and key != "_target_"}
    )
    state = torch.load(directory / "checkpoints/model.002.ckpt", weights_only=True)["state_dict"]
    fresh.load_state_dict(state)

    def accuracy(logits):
        return pytest.approx((torch.as_tensor(logits).argmax(1) == y).float().mean().item())

    assert result["baseline"]["score"] == accuracy(fresh.eval()(x))
    floats = {name: tensor.contiguous() for name, tensor in state.items()}
    assert result["baseline"]["bytes"] == pytest.approx(len(as_safetensors(floats)), abs=16)
    packed = runner.load(directory / "model.safetensors", fresh)
    assert result["optimized"]["score"] == accuracy(packed(x))
    assert result["optimized"]["score"] > 0.9
    assert result["optimized"]["bytes"] == len(main.packed) < result["baseline"]["bytes"] / 3.8
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert result["export"]["score"] == accuracy(logits)

    times = result["benchmark"]["latency_ms"]
    assert result["baseline"]["latency_ms"] == min(times["float torch"], times["float onnxruntime"])
    fastest = max(result["packed"], result["exports"]["onnx"], key=lambda file: file["speedup"])
    slower = fastest["speedup_interval"][1] < 1
    assert ("slower than float" in main.output) is slower
    assert (result["stages"], result["trainer_builds"]) == ({"train": "ran", "optimize": "ran"}, 1)
    assert all(bool(row["methods"]) != bool(row["skipped"]) for row in result["modules"])
    assert "Left float: 3 normalization layers" in main.output
    assert "Warning" not in main.output


def test_a_finished_run_is_answered_without_torch(main):
    before = (main.directory / "result.json").read_bytes()
    done, imported = cold(main.cwd, *MAIN)
    assert (done.returncode, imported) == (0, set())
    assert f"{main.result['optimized']['score']:.4f}" in done.stdout
    assert (main.directory / "result.json").read_bytes() == before


def test_a_wrong_module_name_is_refused_before_lightning_is_imported(tmp_path):
    done, imported = cold(tmp_path, "+optimization.module_name_configs.haed=null")
    assert (done.returncode, imported) == (2, {"torch"})
    assert 'Did you mean "head"' in done.stderr


def test_the_saved_config_repeats_the_run(main):
    again = run(main.cwd, "--config-dir", main.directory, "--config-name", "config")
    assert "This run is finished" in again.output


def test_predict_export_and_benchmark_use_the_packed_model(main, digits, tmp_path):
    shutil.copytree(main.directory, tmp_path / "copy")
    run(tmp_path, "run=copy", "task=predict")
    with (tmp_path / "copy/predictions.csv").open() as file:
        labels = np.array([int(row["label"]) for row in csv.DictReader(file)])
    assert (labels == digits[1].numpy()).mean() == pytest.approx(main.result["optimized"]["score"])
    run(tmp_path, "run=copy", "task=predict", "predict.output=out/p.npz")
    assert (np.load(tmp_path / "out/p.npz")["outputs"].argmax(1) == labels).all()

    (tmp_path / "copy/model.onnx").unlink()
    run(tmp_path, "run=copy", "task=export")
    assert (tmp_path / "copy/model.onnx").read_bytes() == (
        main.directory / "model.onnx"
    ).read_bytes()
    assert json.loads((tmp_path / "copy/result.json").read_text()) == main.result


def test_benchmark_counts_parameters_and_macs(tmp_path):
    directory = run(tmp_path, *QUICK).directory
    with at_work(tmp_path / "outputs"):
        run(tmp_path, *QUICK, "task=benchmark", "benchmark.batch_size=4")
    report = json.loads((directory / "benchmark.json").read_text())
    assert report["notes"] == [NOTE]
    assert (report["macs"], report["parameters"]) == (64 * 32 + 32 * 10, 65 * 32 + 33 * 10)
    times = report["backends"]["torch"]
    assert times["p50_ms"] <= times["p90_ms"] <= times["p99_ms"]
    assert times["samples_per_second"] == pytest.approx(4000 / times["p50_ms"])


def test_plan_and_help_write_nothing(tmp_path):
    rule = "+optimization.module_name_configs.layer1.0.conv1.quantize.bits=8"
    plan = run(tmp_path, "task=plan", "model=resnet18", "optimization=int4", rule).output
    bits = {line.split()[0]: line.split()[-3] for line in plan.splitlines() if "quantize" in line}
    assert (bits["layer1.0.conv1"], bits["layer1.0.conv2"]) == ("8", "4")
    assert "not a supported layer type" in plan
    assert "optimization: auto, binary" in run(tmp_path, "--help").output
    assert (
        "optimization=int4"
        in run(
            tmp_path, "-sc", "query=bash", environment={"COMP_LINE": "runner optimization=i"}
        ).output
    )
    assert list(tmp_path.iterdir()) == []


def test_other_loggers_optimizers_and_schedules(project):
    choices = ("logger=tensorboard", "optimizer=sgd", "scheduler=cosine", "callbacks=[lr_monitor]")
    ended = run(project, *TOY, *choices, "trainer.log_every_n_steps=1")
    assert list(ended.directory.glob("tensorboard/events.*"))
    with (ended.directory / "metrics.csv").open() as file:
        rates = [float(row["lr-SGD"]) for row in csv.DictReader(file)]
    assert rates == pytest.approx(0.015 * (1 + np.cos(np.pi * np.arange(33) / 33)))
    silent = run(project, *TOY, "logger=none", "scheduler=none")
    assert not (silent.directory / "metrics.csv").exists()


def test_a_run_that_began_and_cannot_go_on_is_recorded_as_failed(tmp_path):
    output = run(tmp_path, *QUICK, "resume.start_epoch=2", code=2).output
    (file,) = tmp_path.glob("outputs/*/result.json")
    result = json.loads(file.read_text())
    assert result["status"] == "failed" and result["error"] in output


def test_a_nan_loss_fails_the_run_with_its_step(project):
    failed = run(project, *TOY, code=1, environment={"TROUBLE": "batch 14 nan"})
    assert "NaN at step 15" in failed.output
    (result,) = project.glob("outputs/*/result.json")
    assert json.loads(result.read_text())["status"] == "failed"
    assert run(project, *TOY).result["stages"]["train"] == "resumed"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trainer.max_epoch=1", 'Did you mean "max_epochs"'),
        ("--resolve", "--cfg job"),
        ("trainer.precision=17", "17"),
        ("data=npz", "data.path"),
        ("scheduler.monitor=val_los", 'Did you mean "val_loss"'),
        ("trainer.strategy=fsdp", "sharded weights"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("optimizer.beta=1", 'Did you mean "betas"'),
        ("data.batch_size=0", "data.batch_size: 0 is out of range"),
        ("optimization.global_config.quantize.bits=9", "bits: 9 is out of range"),
        ("callbacks.logging.refresh_rate=0", "refresh_rate: 0"),
        ("runtime.mode=fast", "inference_auto"),
        ("objective.score=f1", '"f1" is not logged'),
        ("model.num_outputs=3", "number of outputs"),
        ("model._target_=gone.Net", "can't be imported"),
        ("weights=other.pt", "fc1.weight"),
        ("weights=cut.pt", "cut.pt"),
    ],
)
def test_bad_input_exits_2_before_training(tmp_path, argument, message):
    torch.save({"fc1.weight": torch.zeros(3, 3)}, tmp_path / "other.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "other.pt").read_bytes()[:400])
    output = run(tmp_path, *QUICK, argument, code=2).output
    assert message in output
    assert "Traceback" not in output
    assert "Epoch" not in output
