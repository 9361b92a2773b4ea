"""A run's folder loads and predicts after it was moved, without its data and without the hub."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import runner
from runner.errors import UserError
from runner_plugins.models.hf.model import load as load_hf
from runner_plugins.models.mlp import MLP
from tests import command
from tests.pipeline.standalone.cases import CASES, COMMIT, EVERY_CASE, TEXT, predict
from tests.plugins.models import tiny_models as tiny

hf = pytest.importorskip("transformers")
RELEASED = Path(__file__).parents[2] / "samples/runs-1/finished-ebbe5856bb84"


@pytest.mark.parametrize("name", EVERY_CASE)
def test_predict_answers_as_it_did_with_the_hub_and_the_data(moved_run, tmp_path, name):
    run = moved_run(name)
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    output, answers = predict(tmp_path, copy, f"predict.input={run.new}")
    assert "other inputs" not in output
    assert answers.keys() == run.answers.keys()
    # Without the float model, a decoder's logits follow the packed model's own text.
    for key in answers.keys() - ({"outputs"} if name in ("t5", "whisper") else set()):
        if answers[key].dtype.kind == "f":
            np.testing.assert_allclose(answers[key], run.answers[key], rtol=1e-6)
        else:
            np.testing.assert_array_equal(answers[key], run.answers[key])
    assert not runner.load(copy).training


def test_a_folder_that_kept_no_files_warns_of_changed_inputs(moved_run, tmp_path):
    run = moved_run("table")
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    (copy / "model_info.json").unlink()
    output, _ = predict(tmp_path, copy, f"predict.input={run.new}", f"data.path={run.new}")
    assert "other inputs" in output


@pytest.mark.optional
@pytest.mark.parametrize("name", ["hf_text_classifier", "hf_image_classifier", "whisper"])
def test_the_test_split_needs_no_hub(moved_run, tmp_path, name):
    copy = shutil.copytree(moved_run(name).folder, tmp_path / "copy")
    CASES[name].make(tmp_path)
    shutil.rmtree(tmp_path / "cache")
    _, answers = predict(tmp_path, copy, "data.path=data")
    assert len(answers["outputs"]) > 0


@pytest.mark.parametrize("mode", ["default", "cpu"])
def test_an_embedder_comes_back_with_its_tokenizer_pooling_and_revision(moved_run, mode):
    run = moved_run("embedder")
    with runner.change_mode(mode):
        model = runner.load(run.folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(run.folder / "model_files")
    inputs = tokenizer(TEXT, truncation=True, max_length=12, return_tensors="pt")
    expected = torch.from_numpy(run.answers["outputs"])
    torch.testing.assert_close(model(**inputs)["embeddings"], expected)
    assert isinstance(model, hf.BertModel)
    source = json.loads((run.folder / "model_files/source.json").read_text())
    assert (source["name"], source["revision"]) == ("someone/tiny", COMMIT)
    assert not list((run.folder / "model_files").rglob("*.safetensors"))


@pytest.mark.optional
def test_a_new_head_has_the_class_names_of_the_data(moved_run):
    model = runner.load(moved_run("hf_text_classifier").folder)
    assert model.config.id2label == {0: "x", 1: "y", 2: "z"}


def test_what_loading_pretrained_weights_untied_or_widened_stays_so(tmp_path):
    """As in Flan-T5, the files hold an output layer of its own, and `wo` stays in float32."""
    original = hf.T5ForConditionalGeneration.from_pretrained(tiny.t5(tmp_path / "t5"))
    original.lm_head.weight = nn.Parameter(torch.randn_like(original.lm_head.weight))
    original.save_pretrained(tmp_path / "t5")
    tiny.lines(tmp_path / "s.txt", 12)
    words = ["model=hf", f"model.name={tmp_path / 't5'}", "model.dtype=float16", "data=lines"]
    words += [f"data.path={tmp_path / 's.txt'}", f"output_root={tmp_path}"]
    job = runner.Runner(runner.compose([*words, "optimization=int4_round"]))
    job.optimize()
    expected = runner.load(job.directory, load_hf(str(tmp_path / "t5"), dtype="float16"))
    shutil.rmtree(tmp_path / "t5")

    model = runner.load(job.directory)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model.lm_head.weight, model.shared.weight)
    assert {value.dtype for value in model.parameters()} == {torch.float16, torch.float32}


def test_a_rotary_model_is_filled_on_the_meta_device(tmp_path):
    config = hf.LlamaConfig(vocab_size=12, num_hidden_layers=1, **tiny.SIZES)
    config.tie_word_embeddings = True
    original = hf.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    runner.save(runner.compress(original, {"global_config": {"quantize": {}}}), tmp_path / "m")
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    tokens = torch.arange(12)[None]
    assert torch.equal(runner.load(tmp_path / "m", model)(tokens).logits, original(tokens).logits)


def test_a_folder_of_the_first_release_loads():
    sizes = yaml.safe_load((RELEASED / "config.yaml").read_text())["model"]["hidden"]
    expected = runner.load(RELEASED / "model.safetensors", MLP((1, 8, 8), 10, sizes))
    x = torch.rand(3, 1, 8, 8)
    for path in (RELEASED, RELEASED / "model.safetensors"):
        assert torch.equal(runner.load(path)(x), expected(x))


def test_a_model_sized_by_a_data_module_loads(project):
    words = ("--config-dir", "my_conf", "data=toy", *command.QUICK)
    run = command.run(project, *words).directory
    assert isinstance(runner.load(run), MLP)


def with_model(run, tmp_path, **changes):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    config = yaml.safe_load((copy / "config.yaml").read_text())
    config["model"] |= changes
    (copy / "config.yaml").write_text(yaml.safe_dump(config | {"plugins": ["mine"]}))
    return copy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_target_": "mine.Net"}, r"your own, 'mine\.Net'.* runner\.load\('.*copy', MyNet\(\)\)"),
        ({"_target_": "runner_plugins.models.hub.find_file"}, "your own"),
        ({"hidden": {"_target_": "mine.Net"}}, r"model\.hidden"),
        ({"hidden": [7]}, "does not fit this model"),
    ],
)
def test_load_runs_no_code_that_the_folder_names(
    moved_run, tmp_path, monkeypatch, changes, message
):
    (tmp_path / "mine.py").write_text("class Net: ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    copy = with_model(moved_run("table"), tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        runner.load(copy)
    assert "mine" not in sys.modules
    assert runner.load(copy, MLP((3,), 2))(torch.ones(1, 3)).shape == (1, 2)


def test_a_kept_config_can_not_name_code(moved_run, tmp_path):
    copy = shutil.copytree(moved_run("embedder").folder, tmp_path / "copy")
    files = copy / "model_files"
    (files / "mine.py").write_text("raise SystemExit")
    config = json.loads((files / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModel": "mine.Net"}
    config["attn_implementation"] = "unknown"
    (files / "config.json").write_text(json.dumps(config))
    assert runner.load(copy).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "no such file"),
        ("config.yaml", None, r"Give a fresh instance: runner\.load\("),
        ("config.yaml", "seed: 0", "config.yaml is damaged"),
        ("model_info.json", '{"format": 1, "da', "model_info.json can't be read"),
        ("model_info.json", '{"format": 9}', "newer release"),
        ("model_files/config.json", "{", "can't load it"),
        ("model_files/source.json", "[]", "source.json is damaged"),
        ("model_files/1_Pooling/config.json", None, "1_Pooling/config.json"),
    ],
)
def test_a_missing_or_damaged_file_is_named(moved_run, tmp_path, name, content, message):
    copy = shutil.copytree(moved_run("embedder").folder, tmp_path / "copy")
    (copy / name).unlink()
    if content is not None:
        (copy / name).write_text(content)
    with pytest.raises(UserError, match=message):
        runner.load(copy)
