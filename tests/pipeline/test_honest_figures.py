"""Each figure is of one file, and every loss is said aloud."""

import json
import math

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file

import runner
from tests.command import QUICK, TOY, run
from tests.plugins.data import tiny_hub
from tests.project import toy

AS_IT_IS = ("trainer.max_epochs=0", "exporter=none", "runtime.mode=default")
TWO_BITS = ("optimization=int4_round", "optimization.global_config.quantize.bits=2")


def notes(ended):
    return " ".join(ended.result["notes"])


def test_each_file_has_its_own_score_agreement_and_error(project):
    ended = run(project, *TOY, *TWO_BITS, "exporter=onnx")
    result, directory = ended.result, ended.directory
    x, y = toy.points(101, 2)
    network = toy.network().eval()
    checkpoint = torch.load(directory / "checkpoints/model.003.ckpt", weights_only=True)
    network.load_state_dict(checkpoint["state_dict"])
    before = network(x).argmax(1).numpy()
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    packed = runner.load(directory / "model.safetensors", toy.network()).eval()
    files = [
        (result["packed"], packed(x).argmax(1).numpy()),
        (result["exports"]["onnx"], session.run(None, {"input": x.numpy()})[0].argmax(1)),
    ]
    for entry, after in files:
        change = (after == y.numpy()).astype(float) - (before == y.numpy())
        assert entry["bytes"] == (directory / entry["file"]).stat().st_size
        assert entry["score"] == pytest.approx((after == y.numpy()).mean())
        assert entry["agreement"] == pytest.approx((after == before).mean())
        assert entry["drop_error"] == pytest.approx(change.std(ddof=1) / math.sqrt(101))
        assert entry["latency_ms"] == result["benchmark"]["latency_ms"][entry["backend"]]
        low, high = entry["speedup_interval"]
        assert low <= entry["speedup"] <= high
    assert result["optimized"]["agreement"] == result["packed"]["agreement"] < 1
    assert result["packed"]["backend"] == "torch"
    assert (result["test_samples"], result["benchmark"]["input_shapes"]) == (101, [[1, 8]])


def test_a_module_with_its_own_steps_gets_an_agreement_and_an_error(project):
    arguments = ("model._target_=toy.Lit", "objective.score=loss", "exporter=onnx")
    result = run(project, *TOY, *TWO_BITS, *arguments).result
    for entry in (result["packed"], result["exports"]["onnx"]):
        assert 0.5 < entry["agreement"] < 1
        assert 0 < entry["drop_error"] < entry["score"]
        assert entry["rejected"] is None


def test_a_drop_is_said_only_beyond_noise(tmp_path):
    ruined = run(tmp_path, *QUICK, "optimization.global_config.prune.sparsity=0.98")
    assert "test accuracy from" in notes(ruined) and "optimization=auto" in ruined.output
    assert "accuracy" not in notes(run(tmp_path, *QUICK))


def test_lost_zeros_are_said_and_the_advice_keeps_them(project):
    network = toy.network()
    name, layer = next((n, m) for n, m in network.named_modules() if hasattr(m, "in_features"))
    layer.weight.data[:, ::2] = 0
    torch.save(network.state_dict(), project / "w.pt")
    rule = f"optimization.module_name_configs.{name}"
    given = (*TOY, *AS_IT_IS, "weights=w.pt", f"{rule}.palettize.bits=2")
    assert "prune.sparsity=0.50" in notes(run(project, *given))
    assert "Sparsity" not in notes(run(project, *given, f"{rule}.prune.sparsity=0.50"))


def test_a_model_that_reloads_differently_is_said(project):
    arguments = (*TOY, *AS_IT_IS, "optimization=int8")
    assert "state_dict lacks" in notes(run(project, *arguments, "model._target_=toy.Forgetful"))
    assert "state_dict lacks" not in notes(run(project, *arguments))


@pytest.mark.parametrize("training", [False, True])
def test_a_lora_layer_is_merged_once(tmp_path, training):
    model, x = toy.Adapted(8, 3).train(training), torch.randn(4, 8)
    runner.save(model, tmp_path / "once.safetensors")
    runner.save(runner.load(tmp_path / "once.safetensors", toy.Adapted(8, 3)), tmp_path / "twice")
    loaded = runner.load(tmp_path / "twice", toy.Adapted(8, 3))
    for mode in (False, True):
        torch.testing.assert_close(loaded.train(mode)(x), model.train(mode)(x))


def test_classes_on_axis_1_and_a_mask_through_kwargs(project):
    arguments = (*TOY, "model._target_=toy.Tagger", "data={_target_:toy.Tags}")
    ended = run(project, *arguments)
    run(project, *arguments, "task=predict", "predict.output=p.npz")
    answers = np.load(project / "p.npz")
    assert (answers["label"] == answers["outputs"].argmax(1)).all()
    assert ended.result["test_samples"] == 64


def test_sizes_are_against_a_bfloat16_weights_file(project):
    state = toy.network().to(torch.bfloat16).state_dict()
    save_file(state, project / "w.safetensors")
    ended = run(project, *TOY, *AS_IT_IS, "weights=w.safetensors")
    on_disk = (project / "w.safetensors").stat().st_size
    assert ended.result["baseline"]["bytes"] == pytest.approx(on_disk, abs=24)


def test_benchmark_compares_with_the_float_model(tmp_path):
    directory = run(tmp_path, *QUICK).directory
    assert "float" in run(tmp_path, *QUICK, "task=benchmark").output
    report = json.loads((directory / "benchmark.json").read_text())
    assert list(report["float_backends"]) == list(report["backends"]) == ["torch"]
    assert report["backends"]["torch"]["speedup"] > 0


def test_a_search_that_finds_no_gain_says_so(tmp_path):
    hopeless = "optimization.candidates.size=[{prune:{sparsity:0.99}}]"
    ended = run(tmp_path, *QUICK, "optimization=auto", hopeless)
    assert "The search found no gain" in notes(ended)
    assert ended.result["ship"] is None


def test_a_binary_candidate_serves_an_embedding(project):
    arguments = ("model._target_=toy.Tokens", "data.form=tokens", "optimization=auto")
    candidates = "optimization.candidates.size=[{binarize:{inputs:sign}}]"
    ended = run(project, *TOY, *arguments, candidates, "optimization.max_drop=1")
    (embedding,) = (row for row in ended.result["modules"] if row["type"] == "Embedding")
    assert embedding["methods"] == ["binarize"]


def test_convert_warns_if_no_layer_gets_a_kernel(caplog):
    rule = {"global_config": {"quantize": {"bits": 4}}}
    runner.convert(runner.compress(torch.nn.Linear(64, 64), rule), "cpu")
    assert "No layer runs on" not in caplog.text
    runner.convert(runner.compress(torch.nn.Linear(64, 64).double(), rule), "cpu")
    assert "No layer runs on a cpu kernel" in caplog.text
    caplog.clear()
    model = runner.convert(runner.compress(torch.nn.Linear(64, 64).bfloat16(), rule), "cpu")
    assert runner.kernel_report(model)[""].kernel or "No layer runs on" in caplog.text


class TestPretrainedTextModels:
    @pytest.fixture
    def command(self, tmp_path):
        """Saves a tiny DistilBERT of a given class, and runs the command on it."""
        transformers = pytest.importorskip("transformers")
        folder = tiny_hub.text_classifier(tmp_path / "hub")
        (tmp_path / "d.csv").write_text("text,label\n" + "good film,1\nvery bad film,0\n" * 20)

        def command(head, labels, *more, dtype=torch.float32, code=0):
            config = transformers.AutoConfig.from_pretrained(folder)
            config.num_labels = labels
            getattr(transformers, f"DistilBert{head}")(config).to(dtype).save_pretrained(folder)
            data = ("data=csv", "data.path=d.csv", "data.target=label", "data.text=text")
            model = ("model=hf_text_classifier", "model.name=hub")
            return run(tmp_path, *model, *data, *AS_IT_IS, *more, code=code)

        return command

    def test_a_reranker_keeps_its_head_or_is_refused(self, command):
        assert "model.num_outputs=1" in command("ForSequenceClassification", 1, code=2).output
        kept = command("ForSequenceClassification", 1, "model.num_outputs=1")
        assert "random" not in kept.output

    def test_a_token_classifier_is_refused(self, command):
        assert "labels each token" in command("ForTokenClassification", 2, code=2).output

    def test_a_head_that_was_not_trained_is_said(self, command):
        assert "classifier.weight" in notes(command("Model", 2))

    def test_the_source_is_named_and_sized_in_its_own_type(self, command, tmp_path):
        ended = command("ForSequenceClassification", 2, dtype=torch.bfloat16)
        assert "The pretrained weights are from hub" in ended.output
        assert "scratch" not in ended.output and "class gave it" not in ended.output
        on_disk = (tmp_path / "hub/model.safetensors").stat().st_size
        assert ended.result["baseline"]["bytes"] == pytest.approx(on_disk, rel=0.03)
