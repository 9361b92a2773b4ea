"""Users' models and data modules, as they are."""

import numpy as np
import pytest
import torch

import runner
from tests.command import TOY, run
from tests.project import toy

INT8 = (*TOY, "optimization=int8")


def accuracy(network):
    x, y = toy.points(101, 2)
    return pytest.approx((network(x).argmax(1) == y).float().mean().item())


def test_a_lightning_module_that_builds_its_layers_in_setup(project):
    model = (*INT8, "model._target_=toy.Lit", "objective.score=val/hits")
    assert "objective.mode" in run(project, *model, code=2).output
    ended = run(project, *model, "objective.mode=max", "exporter=onnx")
    fresh = toy.Lit()
    fresh.setup("fit")
    loaded = runner.load(ended.directory / "model.safetensors", fresh).eval()
    assert ended.result["optimized"]["score"] == accuracy(loaded.net)
    assert ended.result["export"]["score"] == pytest.approx(
        ended.result["baseline"]["score"], abs=0.03
    )
    assert not ended.result["exports"]["onnx"]["unfused"]
    assert (ended.result["metric"], loaded.epochs) == ("hits", 3)
    assert ended.result["modules"][0]["name"] == "net.0"


def test_calibration_sees_what_the_modules_own_step_feeds_it(project):
    ended = run(project, *INT8, "model._target_=toy.Manual")
    fresh = toy.Manual()
    fresh.configure_model()
    loaded = runner.load(ended.directory / "model.safetensors", fresh).eval()
    assert ended.result["optimized"]["score"] == accuracy(lambda x: loaded(2 * x))
    spec = loaded.body.input_transform.packed()
    assert (255 - spec.zero_point) * spec.scale > 5


def test_a_pytorch_lightning_module_with_its_own_loaders(project):
    model = ("model._target_=old_style.Classifier", "data=from_model", "data.batch_size=8")
    ended = run(project, *INT8, *model, "optimization.finetune={epochs:1,lr:0.001}")
    assert ended.result["optimized"]["score"] > 0.7
    assert "22/22" in ended.output
    assert "no test split" in ended.output


@pytest.mark.parametrize(
    ("model", "form", "metric"),
    [
        ("TwoInputs", "dict", "accuracy"),
        ("TwoInputs", "triple", "accuracy"),
        ("Tokens", "tokens", "accuracy"),
        ("Value", "value", "mse"),
    ],
)
def test_plain_modules_with_other_batches_and_outputs(project, model, form, metric):
    exporter = "exporter=onnx" if form == "dict" else "exporter=none"
    arguments = (f"model._target_=toy.{model}", f"data.form={form}", "optimizer.lr=0.1", exporter)
    result = run(project, *INT8, *arguments).result
    score = result["optimized"]["score"]
    assert result["metric"] == metric
    assert score < 0.2 if metric == "mse" else score > 0.75
    if form == "dict":
        assert result["export"]["score"] == pytest.approx(score, abs=0.02)


def test_a_loss_and_a_metric_by_target_under_mixed_precision(project):
    ended = run(
        project,
        *TOY,
        "objective.loss={_target_:torch.nn.CrossEntropyLoss,label_smoothing:0.1}",
        "objective.metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,num_classes:3}",
        "trainer.precision=bf16-mixed",
    )
    loaded = runner.load(ended.directory / "model.safetensors", toy.network()).eval()
    # Micro-averaged F1 is accuracy.
    assert (ended.result["metric"], ended.result["optimized"]["score"]) == ("f1", accuracy(loaded))


def test_given_weights_are_compressed_without_training(project):
    network = toy.network().eval()
    torch.save({f"module.{k}": v for k, v in network.state_dict().items()}, project / "w.pt")
    ended = run(project, *INT8, "weights=w.pt", "trainer.max_epochs=0")
    assert ended.result["baseline"]["score"] == accuracy(network)
    assert "Epoch" not in ended.output


def test_a_failed_export_keeps_the_packed_file_and_the_results(project):
    ended = run(project, *INT8, "model._target_=toy.Unexportable", "exporter=onnx")
    assert "The export to model.onnx failed" in ended.output
    assert ended.result["export"]["error"]
    assert ended.result["optimized"]["backend"] == "torch"
    assert [path.name for path in ended.directory.glob("model.*")] == ["model.safetensors"]


@pytest.mark.optional
@pytest.mark.parametrize("recipe", ["int4", "int8", "prune_palette"])
def test_torch_compile(project, recipe):
    arguments = (*TOY, f"optimization={recipe}", "optimization.finetune.epochs=1")
    arguments += ("trainer.max_epochs=10",)
    compiled, plain = run(project, *arguments, "compile=true"), run(project, *arguments)
    score = plain.result["optimized"]["score"]
    assert compiled.result["optimized"]["score"] == pytest.approx(score, abs=0.03)
    assert compiled.result["optimized"]["score"] > 0.75
    assert "torch._dynamo" not in compiled.output and "torch/_dynamo" not in compiled.output


def test_a_step_that_calls_its_layers_in_turn_predicts_what_it_scores(project):
    arguments = (*INT8, "model._target_=toy.Layers", "data._target_=toy.Augmenting")
    ended = run(project, *arguments, "trainer.limit_val_batches=1")
    run(project, f"run={ended.directory}", "task=predict", "predict.output=p.npz")
    outputs = torch.from_numpy(np.load(project / "p.npz")["outputs"])
    assert ended.result["optimized"]["score"] == accuracy(lambda _: outputs)
    assert ended.result["optimized"]["score"] == pytest.approx(
        ended.result["baseline"]["score"], abs=0.03
    )


def test_a_step_that_no_forward_repeats_is_compressed_but_not_exported(project):
    ended = run(project, *INT8, "model._target_=toy.Layers", "+model.skip=true", "exporter=onnx")
    assert ended.result["optimized"]["score"] == pytest.approx(
        ended.result["baseline"]["score"], abs=0.03
    )
    assert "needs a forward" in ended.result["export"]["error"]
    assert "whole step" in ended.output


def test_a_custom_loss_does_not_broadcast(project):
    x = np.random.default_rng(0).normal(size=(256, 8)).astype("float32")
    np.savez(project / "d.npz", x_train=x, y_train=x[:, 0], x_test=x, y_test=x[:, 0])
    arguments = ("model._target_=toy.Value", "data=npz", "data.path=d.npz", "optimizer.lr=0.3")
    ended = run(project, *TOY, *arguments, "objective.loss={_target_:torch.nn.MSELoss}")
    assert ended.result["baseline"]["score"] < 0.3
    refused = run(project, *TOY, *arguments, "task=predict", "predict.output=d.npz", code=2)
    assert "would change data.path" in refused.output


def test_one_output_for_three_classes_is_refused(project):
    assert "one output" in run(project, *TOY, "model._target_=toy.Value", code=2).output


def test_a_folder_with_the_users_own_files_is_not_taken_over(project):
    (project / "config.yaml").write_text("mine: 1")
    assert "holds config.yaml" in run(project, *TOY, "hydra.run.dir=.", code=2).output
    assert (project / "config.yaml").read_text() == "mine: 1"


def test_predictions_use_the_trained_buffers_that_the_step_uses(project):
    ended = run(project, *TOY, "model._target_=toy.Shifted")
    run(project, f"run={ended.directory}", "task=predict", "predict.output=p.npz")
    outputs = torch.from_numpy(np.load(project / "p.npz")["outputs"])
    assert ended.result["optimized"]["score"] == accuracy(lambda _: outputs)
