"""`model=hf` as a plugin, against the same model loaded by plain transformers."""

import gc
import json
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from runner.errors import UserError
from runner.workload.model_task import model_task
from runner.workload.origin import weights_origin
from runner_plugins.data.audio_folder import AudioFolder
from runner_plugins.data.image_folder import ImageFolder
from runner_plugins.data.lines import Lines
from runner_plugins.data.tokens import tokenize
from runner_plugins.models.hf import generation
from runner_plugins.models.hf.model import load
from tests.plugins.data import tiny_hub
from tests.plugins.models import tiny_models
from tests.plugins.models.tiny_models import hf

TEXTS = ["good film", "a very very bad film", "bad"]


def batch_of(name, texts=TEXTS):
    return tokenize([texts], name, None).fetch(torch.arange(len(texts)))[0]


def alone(name, text):
    return {
        "input_ids": hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    }


def weighted_mean(states):
    weights = torch.arange(1.0, len(states) + 1)
    return weights @ states / weights.sum()


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.max(0).values),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode": "weightedmean"}, weighted_mean),
        ({"pooling_mode": ["mean_sqrt_len_tokens"]}, lambda s: s.sum(0) / len(s) ** 0.5),
    ],
)
def test_an_embedder_follows_its_own_files_whatever_the_padding(tmp_path, settings, pool):
    name = tiny_models.embedder(tmp_path, settings)
    model = load(name).eval()
    assert model_task(model).kind == "embedding"
    encoder = hf.AutoModel.from_pretrained(name)
    dense = load_file(tmp_path / "2_Dense/model.safetensors")
    pooled = torch.stack([pool(encoder(**alone(name, text))[0][0]) for text in TEXTS])
    expected = functional.linear(pooled, dense["linear.weight"], dense["linear.bias"]).tanh()
    expected = expected / expected.norm(dim=1, keepdim=True)

    inputs = batch_of(name)
    torch.testing.assert_close(model(**inputs), {"embeddings": expected})
    copy = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(copy(*inputs.values()), {"embeddings": expected})


@pytest.mark.parametrize("saved_as", ["BertModel", "BertForMaskedLM"])
def test_a_bare_encoder_gives_its_mean_and_keeps_its_module_names(tmp_path, saved_as):
    name = tiny_models.bert(tmp_path, saved_as)
    model = load(name, num_outputs=5).eval()
    states = hf.AutoModel.from_pretrained(name)(**alone(name, TEXTS[0]))[0]
    torch.testing.assert_close(model(**batch_of(name))["embeddings"][0], states[0].mean(0))
    assert "encoder.layer.0.attention.self.query.weight" in model.state_dict()
    assert model.pooler is None and not weights_origin(model).untrained


def test_steps_that_are_unknown_or_damaged_are_refused(tmp_path):
    name = tiny_models.embedder(tmp_path)
    dense = tmp_path / "2_Dense/config.json"
    dense.write_text(dense.read_text().replace("torch.nn.modules.activation.Tanh", "os.system"))
    with pytest.raises(UserError, match=r"2_Dense can't be used.*system is not among"):
        load(name)
    steps = tmp_path / "modules.json"
    steps.write_text(steps.read_text().replace("models.Dense", "models.Router"))
    with pytest.raises(UserError, match="lists Transformer, Pooling, Router, Normalize"):
        load(name)


def test_a_config_can_name_only_a_model_class(tmp_path):
    name = tiny_models.bert(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "architectures": ["pipeline"]}))
    with pytest.raises(UserError, match='has no class for "pipeline"'):
        load(name)


@pytest.mark.parametrize(
    ("make", "kind", "shapes"),
    [
        (tiny_models.dinov2, "embedding", {"embeddings": (2, 16)}),
        (tiny_hub.image_classifier, "classification", {"logits": (2, 4)}),
        (tiny_models.segformer, "segmentation", {"logits": (2, 3, 8, 8)}),
        (tiny_models.detr, "detection", {"logits": (2, 5, 3), "pred_boxes": (2, 5, 4)}),
    ],
)
def test_vision_models_return_their_answers_only(tmp_path, make, kind, shapes):
    name = make(tmp_path)
    model = load(name, input_shape=[3, 32, 32], num_outputs=0).eval()
    pixels = torch.randn(2, 3, 32, 32)
    outputs = model(pixels)
    assert model_task(model).kind == kind
    assert {key: tuple(value.shape) for key, value in outputs.items()} == shapes
    plain = type(model).from_pretrained(name)(pixels)
    expected = plain.logits if "logits" in plain else plain.last_hidden_state[:, 0]
    torch.testing.assert_close(next(iter(outputs.values())), expected)


def test_a_model_in_16_bits_takes_float32_pixels(tmp_path):
    name = tiny_hub.image_classifier(tmp_path)
    pixels = torch.randn(2, 3, 16, 16)
    logits = load(name, dtype="bfloat16").eval()(pixel_values=pixels).logits
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(logits.float(), load(name).eval()(pixels).logits, atol=0.05, rtol=0)
    with pytest.raises(UserError, match=r"model\.dtype"):
        load(name, dtype="int8")


def test_the_labels_decide_what_one_output_means_and_whether_a_head_is_new(tmp_path):
    name = tiny_models.reranker(tmp_path)
    for outputs, kind in {0: "regression", 1: "regression", 2: "classification"}.items():
        model = load(name, num_outputs=outputs)
        assert model_task(model).kind == kind
        assert model.classifier.out_features == 1 and not weights_origin(model).needs_training
    model = load(name, num_outputs=3)
    assert model.classifier.out_features == 3 and model_task(model).kind == "classification"
    assert "the data asks for 3" in weights_origin(model).needs_training


def test_a_word_has_the_tag_of_its_first_token(tmp_path):
    name = tiny_models.tagger(tmp_path)
    model = load(name, num_outputs=0).eval()
    task = model_task(model)
    assert (task.kind, task.labels) == ("tokens", ("O", "B-FILM", "I-FILM"))
    assert not weights_origin(model).needs_training
    inputs = batch_of(name, ["good films.", "a very very good zebra"])
    top = model(**inputs).logits.argmax(-1)
    tags = [top[0, [1, 2, 4]], top[1, 1:6]]
    assert task.answers(model, inputs) == {
        "words": ["good films .", "a very very good [UNK]"],
        "tags": [" ".join(task.labels[tag] for tag in row) for row in tags],
    }


def greedy_by_hand(model, inputs, start, count):
    """No cache, no batch and no `generate`."""
    tokens = [start]
    while len(tokens) <= count and tokens[-1] != 3:
        logits = model(**inputs, decoder_input_ids=torch.tensor([tokens])).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def test_a_decoder_is_given_the_float_models_own_text_once(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "COMPARED_TOKENS", 6)
    monkeypatch.setattr(generation, "ANSWER_TOKENS", 6)
    name = tiny_models.t5(tmp_path)
    model = load(name).eval()
    task = model_task(model)
    plain = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    expected = [greedy_by_hand(plain, alone(name, text), 0, 6) for text in TEXTS]
    assert len(set(map(tuple, expected))) > 1
    texts = hf.AutoTokenizer.from_pretrained(name).batch_decode(expected, skip_special_tokens=True)
    assert task.answers(model, batch_of(name)) == {"text": texts}

    torch.nn.init.zeros_(model.shared.weight)  # as if compression had ruined it
    inputs = task.complete_inputs(batch_of(name))
    rows = zip(inputs["decoder_input_ids"], inputs["decoder_attention_mask"], strict=True)
    assert [ids[mask == 1].tolist() for ids, mask in rows] == [
        tokens[:-1] if len(tokens) > 2 else tokens for tokens in expected
    ]
    assert list(model(**inputs)) == ["logits"]

    monkeypatch.delattr(generation, "_greedy")
    again = model_task(load(name)).complete_inputs(batch_of(name, TEXTS[:1]))["decoder_input_ids"]
    assert torch.equal(again[0], inputs["decoder_input_ids"][0, : again.shape[1]])
    freed = weakref.ref(model)
    del model
    gc.collect()
    assert freed() is None


def test_whisper_is_asked_for_the_tokens_that_it_would_say(tmp_path):
    name = tiny_models.whisper(tmp_path / "model")
    splits = AudioFolder(path=tiny_models.clips(tmp_path / "clips"), pretrained=name).load()
    model = load(name, input_shape=splits.info.input_shape, num_outputs=0).eval()
    inputs = model_task(model).complete_inputs(splits.test.fetch(torch.arange(2))[0])
    plain = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    expected = greedy_by_hand(plain, {"input_features": inputs["input_features"][:1]}, 2, 8)
    given = inputs["decoder_input_ids"][0][inputs["decoder_attention_mask"][0] == 1]
    assert len(given) > 2 and given.tolist() == expected[:-1]
    assert model(**inputs).logits[0, : len(given)].argmax(-1).tolist() == expected[1:]


def test_a_causal_model_continues_each_text_as_if_it_were_alone(tmp_path):
    name = tiny_models.causal(tmp_path)
    model = load(name).eval()
    plain = hf.AutoModelForCausalLM.from_pretrained(name)
    prompt = alone(name, TEXTS[0])["input_ids"]
    tokens = plain.generate(prompt, max_new_tokens=16)[0, prompt.shape[1] :]
    expected = hf.AutoTokenizer.from_pretrained(name).decode(tokens, skip_special_tokens=True)
    assert expected and model_task(model).answers(model, batch_of(name))["text"][0] == expected


def test_data_of_another_kind_is_refused_with_the_fix(tmp_path):
    text_model = tiny_models.bert(tmp_path / "bert")
    image_model = tiny_models.dinov2(tmp_path / "dino")
    lines = tiny_models.lines(tmp_path / "s.txt")
    photos = tiny_models.images(tmp_path / "photos")
    with pytest.raises(UserError, match=r"s\.txt: is read as text, .* Use data=image_folder"):
        Lines(path=lines, pretrained=image_model).load()
    with pytest.raises(UserError, match=r"photos: is read as images, .* Use data=lines"):
        ImageFolder(path=photos, pretrained=text_model).load()
    with pytest.raises(UserError, match=r"is read as audio, .* takes images"):
        AudioFolder(path=photos, pretrained=image_model).load()
    with pytest.raises(UserError, match=r"takes text, .* \[1, 8, 8\]\. Use data=lines"):
        load(text_model, input_shape=[1, 8, 8])
    with pytest.raises(UserError, match=r"images of 3 channel.* Use data=image_folder"):
        load(image_model, input_shape=[1, 8, 8])


@pytest.mark.optional
def test_detr_loads_without_timm_and_has_all_its_weights():
    model = load("facebook/detr-resnet-50")
    assert not weights_origin(model).untrained
    assert model_task(model).labels[17] == "cat"
