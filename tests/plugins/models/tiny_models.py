"""A tiny model of each kind that `model=hf` knows, in a folder, and data for it."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.plugins.data.tiny_hub import WORDS

hf = pytest.importorskip("transformers")

VOCABULARY = [*WORDS, "##s", "."]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TWO_PARTS = {
    **{"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
    **{"encoder_layers": 1, "decoder_layers": 1},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2},
}


def _save(folder, model_class, config, *preprocessors):
    torch.manual_seed(0)
    for part in (model_class(config), *preprocessors):
        part.save_pretrained(folder)
    return str(folder)


def _tokenizer():
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(VOCABULARY)})


def bert(folder, model_class="BertModel", labels=("a", "b")):
    config = hf.BertConfig(
        vocab_size=len(VOCABULARY),
        num_hidden_layers=1,
        max_position_embeddings=32,
        initializer_range=0.3,
        id2label=dict(enumerate(labels)),
        **SIZES,
    )
    return _save(folder, getattr(hf, model_class), config, _tokenizer())


def embedder(folder, pooling=None):
    """With the files of sentence-transformers: pooling, a dense layer to 4, and normalizing."""
    pooling = pooling or {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    bert(folder)
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3"}
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in steps.items()
        ],
        "sentence_bert_config.json": {"max_seq_length": 12},
        "1_Pooling/config.json": pooling,
        "2_Dense/config.json": {
            **{"in_features": 16, "out_features": 4, "bias": True},
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    dense = {"linear.weight": torch.randn(4, 16) / 4, "linear.bias": torch.randn(4) / 4}
    save_file(dense, folder / "2_Dense/model.safetensors")
    return str(folder)


def tagger(folder):
    return bert(folder, "BertForTokenClassification", ("O", "B-FILM", "I-FILM"))


def reranker(folder):
    return bert(folder, "BertForSequenceClassification", ("LABEL_0",))


def causal(folder):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.5}
    config = hf.GPT2Config(vocab_size=len(VOCABULARY), bos_token_id=2, eos_token_id=3, **sizes)
    return _save(folder, hf.GPT2LMHeadModel, config, _tokenizer())


def t5(folder):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(
        vocab_size=len(VOCABULARY),
        decoder_start_token_id=0,
        eos_token_id=3,
        initializer_factor=5.0,
        **sizes,
    )
    return _save(folder, hf.T5ForConditionalGeneration, config, _tokenizer())


def whisper(folder):
    """It hears one second."""
    config = hf.WhisperConfig(
        vocab_size=len(VOCABULARY),
        num_mel_bins=8,
        max_source_positions=50,
        max_target_positions=12,
        init_std=0.5,
        begin_suppress_tokens=None,
        **{"pad_token_id": 0, "bos_token_id": 2, "decoder_start_token_id": 2, "eos_token_id": 3},
        **TWO_PARTS,
    )
    extractor = hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return _save(folder, hf.WhisperForConditionalGeneration, config, _tokenizer(), extractor)


def sound_classifier(folder):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 20), "conv_kernel": (20, 20)}
    config = hf.Wav2Vec2Config(
        num_hidden_layers=1,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        id2label={0: "yes", 1: "no"},
        **convolutions,
        **SIZES,
    )
    extractor = hf.Wav2Vec2FeatureExtractor(sampling_rate=8000, return_attention_mask=True)
    return _save(folder, hf.Wav2Vec2ForSequenceClassification, config, extractor)


def _square_processor():
    return hf.ViTImageProcessorPil(size={"height": 32, "width": 32})


def dinov2(folder):
    config = hf.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=48, patch_size=8
    )
    return _save(folder, hf.Dinov2Model, config, _square_processor())


def segformer(folder):
    config = hf.SegformerConfig(
        num_encoder_blocks=2,
        **{"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8], "mlp_ratios": [1, 1]},
        **{"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 1]},
        decoder_hidden_size=8,
        num_labels=3,
    )
    return _save(folder, hf.SegformerForSemanticSegmentation, config, _square_processor())


def detr(folder):
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    config = hf.DetrConfig(
        backbone_config=backbone, num_queries=5, id2label={0: "cat", 1: "dog"}, **TWO_PARTS
    )
    processor = hf.DetrImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    return _save(folder, hf.DetrForObjectDetection, config, processor)


def sentences(count):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS[5:], k=draw.randint(2, 8))) for _ in range(count)]


def lines(path, count=24):
    path.write_text("\n".join(sentences(count)))
    return str(path)


def pairs(path, count=24):
    texts = sentences(count + 1)
    rows = [f"{texts[row]},{texts[row + 1]}\n" for row in range(count)]
    path.write_text("query,passage\n" + "".join(rows))
    return str(path)


def images(folder, count=8):
    """Noise in two shapes."""
    folder.mkdir(parents=True)
    draw = np.random.default_rng(0)
    for index in range(count):
        pixels = draw.integers(0, 256, (32, 32 + 16 * (index % 2), 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return str(folder)


def clips(folder, count=8):
    """Tones of different pitches and lengths."""
    soundfile = pytest.importorskip("soundfile")
    folder.mkdir(parents=True)
    for index in range(count):
        seconds = np.arange(4000 + 400 * index) / 16000
        tone = np.sin(2 * np.pi * 300 * (index + 1) * seconds) / 2
        soundfile.write(folder / f"{index}.wav", tone, 16000)
    return str(folder)
