"""Every preset and every task, through the command, on each kind of GPU."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.command import TOY, make_project
from tests.devices.runs import places, run

ROOT = Path(__file__).parents[2]
PRESETS = ROOT / "conf" / "optimization"
SHORT = ("trainer.max_epochs=1", "trainer.limit_train_batches=6", "calibration.batches=2")
TINY = ("model=mlp", "model.hidden=[16]", *SHORT)
PACK_ONLY = ("exporter=none", "runtime.mode=default")
CANDIDATES = (
    "[{quantize: {bits: 4, algorithm: gptq}}, {palettize: {bits: 4}}, "
    "{quantize: {bits: 8, activation_bits: 8}}, {prune: {sparsity: 0.5, algorithm: sparsegpt}}]"
)
WEIGHTS = {"llm_q4": "disk", "llm_q5": "memory", "llm_q8": "auto"}
# What each preset must do, beside fitting its methods.
WORK = {
    "auto": {"calibration", "compensation", "kmeans", "probes", "estimates"},
    "binary": {"calibration", "training"},
    "fast": {"calibration", "probes", "training"},
    "int4": {"calibration", "compensation"},
    "int4_qat": {"calibration", "training"},
    "int4_round": set(),
    "int8": {"calibration"},
    "llm_int4": {"calibration", "compensation"},
    "llm_q4": {"blocks", "compensation"},
    "llm_q5": {"blocks", "compensation"},
    "palette2_dkm": {"kmeans", "training"},
    "palette4": {"kmeans"},
    "prune": {"training"},
    "prune_palette": {"kmeans", "training"},
    "sparse_2_4": {"calibration", "compensation"},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder for each kind of GPU, in which the presets share one float model."""
    return lambda kind: make_project(tmp_path_factory.getbasetemp() / f"presets-{kind}")


def assert_done_on_gpu(folder, kind, work):
    found = places(folder)
    assert set(found) >= work
    expected = {name: {kind} for name in found}
    if kind == "mps" and "kmeans" in found:
        expected["kmeans"] = {"cpu"}
    assert found == expected


def preset_arguments(preset, folder):
    if preset == "binary":
        return (
            "experiment=binary",
            "data=digits",
            "model.channels=[8,8]",
            "model.hidden=16",
            *SHORT,
            "exporter=none",
        )
    if preset == "llm_int4":
        from tests.plugins.data.tiny_hub import language_model

        (folder / "text.txt").write_text("a very good film a bad film\n" * 200)
        model = ("model=hf_causal_lm", f"model.name={language_model(folder / 'gpt')}")
        data = ("data=text", "data.path=text.txt", "data.length=8")
        return ("optimization=llm_int4", *model, *data, *SHORT, *PACK_ONLY)
    if preset.startswith("llm_q"):
        from tests.plugins.models import language_models

        (folder / "story.txt").write_text(language_models.text(), encoding="utf-8")
        name = language_models.save(folder / preset, num_hidden_layers=2)
        model = ("model=hf", f"model.name={name}", f"runtime.weights={WEIGHTS[preset]}")
        data = ("data=text", "data.path=story.txt", "data.length=8", "calibration.batches=2")
        few = ("trainer.limit_val_batches=1", "trainer.limit_test_batches=1")
        return (f"optimization={preset}", *model, *data, *few, *PACK_ONLY)
    arguments = (f"optimization={preset}", *TINY, *PACK_ONLY)
    if preset == "auto":
        return (
            *arguments,
            f"optimization.candidates.size={CANDIDATES}",
            "optimization.max_drop=0.05",
        )
    if preset == "fast":
        return (*arguments, "optimization.max_drop=1", "optimization.finetune.epochs=1")
    return arguments


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_a_preset_computes_on_the_trainers_device(folders, kind, preset):
    folder = folders(kind)
    result = run(folder, kind, *preset_arguments(preset, folder)).result
    compressed = [module for module in result["modules"] if module["methods"]]
    if preset == "none":
        assert not compressed and result["optimized"]["agreement"] == 1
    else:
        assert compressed
        assert_done_on_gpu(folder, kind, {"fitting", *WORK.get(preset, ())})


def test_the_cpu_trainer_keeps_all_work_off_the_gpu(tmp_path):
    run(tmp_path, "cuda", "trainer=cpu", "optimization=int4", *TINY, *PACK_ONLY)
    assert_done_on_gpu(tmp_path, "cpu", {"training", "calibration", "compensation"})


def test_every_task_works_after_a_run_on_a_gpu(tmp_path, kind):
    ended = run(tmp_path, kind, *TINY, "runtime.mode=cpu")
    assert_done_on_gpu(tmp_path, kind, {"training", "calibration", "fitting"})
    directory = ended.directory
    score = ended.result["optimized"]["score"]
    assert ended.result["exports"]["onnx"]["score"] == pytest.approx(score, abs=0.01)

    def task(name, *arguments):
        return run(tmp_path, kind, f"run={directory}", f"task={name}", *arguments)

    task("eval")
    assert json.loads((directory / "eval.json").read_text())["score"] == pytest.approx(score)

    task("predict")
    assert places(tmp_path) == {"prediction": {kind}}
    with (directory / "predictions.csv").open() as file:
        assert len(list(csv.DictReader(file))) == ended.result["test_samples"]

    (directory / "model.onnx").unlink()
    task("export")
    assert (directory / "model.onnx").stat().st_size == ended.result["exports"]["onnx"]["bytes"]

    task("benchmark", "exporter=none")
    report = json.loads((directory / "benchmark.json").read_text())
    assert set(report["backends"]) <= {"torch", "torch+kernels"} and report["backends"]

    assert "quantize" in run(tmp_path, kind, *TINY, "task=plan").output
    run(tmp_path, kind, "task=report")
    assert (tmp_path / "outputs" / "report.html").exists()


def test_gpu_mode_is_raced_and_a_search_times_its_layers_there(tmp_path):
    search = ("optimization=auto", f"optimization.candidates.latency={CANDIDATES}")
    timed = ("optimization.minimize=latency", "runtime.mode=gpu", "exporter=none")
    result = run(tmp_path, "cuda", *TINY, *search, *timed).result
    assert result["baseline"]["backend"] == "torch+cuda"


def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, kind):
    """The network has dropout, so this holds only if the GPU is seeded at every step."""
    recipe = ("optimization=prune_palette", "optimization.finetune.epochs=1")
    exact = ("trainer.max_epochs=1", "trainer.deterministic=true", "checkpoint.every_n_steps=2")
    arguments = (*TOY, *recipe, *exact)
    whole = run(make_project(tmp_path / "whole"), kind, *arguments)

    folder = make_project(tmp_path / "killed")
    for _ in ("training", "fine-tuning"):
        run(folder, kind, *arguments, code=-signal.SIGKILL, TROUBLE="batch 9 SIGKILL")
    resumed = run(folder, kind, *arguments)
    assert resumed.result["stages"]["optimize"] == "resumed"
    assert resumed.packed == whole.packed


def test_jobs_of_a_sweep_keep_cuda_after_a_plugin_has_asked_for_it(tmp_path):
    # A new interpreter, because importing Lightning has already set the variable in this one.
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    sweep = ("-m", "trainer=gpu", "plugins=[tests.devices.asks_for_cuda]", *TINY, *PACK_ONLY)
    command = [sys.executable, "-m", "runner", *sweep]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert len(list(tmp_path.glob("outputs/*/model.safetensors"))) == 1
