import json

import pytest
import torch
from safetensors.torch import load_file

from runner.errors import UserError
from runner_plugins.data.csv import Csv
from runner_plugins.models import hugging_face
from tests.plugins.data import tiny_hub
from tests.plugins.data.samples import everything


def test_a_language_model_is_plain_tied_quiet_and_without_cache(tmp_path, capfd):
    name = tiny_hub.language_model(tmp_path)
    capfd.readouterr()
    model = hugging_face.causal_lm(name, [4])
    assert type(model).__name__ == "GPT2LMHeadModel"
    assert model.lm_head.weight is model.transformer.wte.weight
    assert list(model(torch.zeros(1, 4, dtype=torch.int64))) == ["logits"]
    assert capfd.readouterr() == ("", "")


def test_a_classifier_keeps_its_head_unless_the_classes_differ(tmp_path, caplog):
    name = tiny_hub.image_classifier(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")["classifier.1.weight"]
    assert torch.equal(
        hugging_face.image_classifier(name, [3, 8, 8], 4).classifier[1].weight, saved
    )
    assert "random" not in caplog.text
    assert hugging_face.image_classifier(name, [3, 8, 8], 2).classifier[1].out_features == 2
    assert "classifier.1.weight. They start at random" in caplog.text
    for shape in ([1, 8, 8], [64]):
        with pytest.raises(UserError, match="Use data=image_folder"):
            hugging_face.image_classifier(name, shape, 4)


def test_a_folders_own_code_never_runs(tmp_path):
    pytest.importorskip("transformers")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="own code are not loaded"):
        hugging_face.causal_lm(str(tmp_path))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match="is not a folder"):
        hugging_face.causal_lm(str(tmp_path / "absent"))


@pytest.mark.optional
def test_a_pretrained_classifier_agrees_with_the_labels(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = '"A warm, funny film.",positive\nDull and far too long.,negative\n'
    (tmp_path / "d.csv").write_text("review,label\n" + rows * 3)
    splits = Csv(path=str(tmp_path / "d.csv"), target="label", pretrained=name).load()
    model = hugging_face.text_classifier(name, splits.info.input_shape, splits.info.num_outputs)
    inputs, targets = everything(splits)
    assert torch.equal(model.eval()(**inputs).logits.argmax(1), targets)
