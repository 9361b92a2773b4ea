"""Two pretrained Hugging Face models as int8 ONNX files: size, speed and agreement with float.

python -m tests.benchmarks.onnx_pretrained [resnet] [distilbert]

Needs the `hf` extra, both models, and Debian's dataset-fashion-mnist and dict-devil.
"""

import gzip
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

from runner_plugins.data.fashion_mnist import FashionMNIST
from runner_plugins.exporters.onnx import OnnxExporter
from runner_plugins.models.hub import from_pretrained
from runner_plugins.models.hugging_face import image_classifier, text_classifier
from tests.benchmarks.onnx_resnet18 import compressed, normalized, photographs, processor, race

RESNET = "microsoft/resnet-50"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STATIC = {"bits": 8, "activation_bits": 8}
DYNAMIC = {**STATIC, "dynamic": True}
GROUPS = {"bits": 8, "group_size": 32}
# The exceptions are the layers whose rounding moved the logits most on other samples than these.
STEM = {"resnet.embedder": None, "classifier": {"quantize": GROUPS}}
RESNET_RECIPES = {
    "int8": (STATIC, None),
    "int8, stem and first stage float": (STATIC, STEM | {"resnet.encoder.stages.0": None}),
    "8-bit weights only, stem and first block float": (
        GROUPS,
        STEM | {"resnet.encoder.stages.0.layers.0": None},
    ),
}
DISTILBERT_RECIPES = {
    "int8": (STATIC, None),
    "dynamic int8": (DYNAMIC, None),
    "dynamic int8, feed-forward weights only": (DYNAMIC, {"*.ffn.lin*": {"quantize": {"bits": 8}}}),
}


def clothes(split, count):
    pixels = split.inputs[:count].expand(-1, 3, -1, -1) / 255
    return normalized(functional.interpolate(pixels, 224, mode="bilinear"))


def definitions():
    """The first paragraph of each entry in The Devil's Dictionary, without its headword."""
    text = gzip.decompress(Path("/usr/share/dictd/devil.dict.dz").read_bytes()).decode("latin-1")
    found = re.findall(r"^[A-Z-]{2,}, [a-z.]+ +(.+?)\n\n", text, re.MULTILINE | re.DOTALL)
    return [" ".join(entry.split()) for entry in found]


def measure(name, model, exporter, recipes, inputs, calibration, samples, timed):
    """Print a row for each recipe. No sample is among the calibration batches."""
    with tempfile.TemporaryDirectory() as folder:
        plain, small = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        exporter.export(model, timed, [], plain)
        baseline = exporter.open(plain, 1)
        expected = torch.cat([baseline(x)[0] for x in samples]).argmax(1)
        for label, (recipe, by_name) in recipes.items():
            exporter.export(
                compressed(model, recipe, calibration, by_name), timed, calibration, small
            )
            session = exporter.open(small, 1)
            agreement = (torch.cat([session(x)[0] for x in samples]).argmax(1) == expected).float()
            times = race({"float": baseline, "int8": session}, timed, rounds=10)
            print(
                f"| {name} | {label} | {plain.stat().st_size / small.stat().st_size:.2f} "
                f"| {times['float']:.0f} | {times['int8']:.0f} "
                f"| {times['float'] / times['int8']:.2f} "
                f"| {agreement.mean():.1%} of {len(samples)} {inputs} |",
                flush=True,
            )


def resnet():
    model, exporter, splits = image_classifier(RESNET).eval(), OnnxExporter(), FashionMNIST().load()
    for inputs, (calibration, samples) in {
        "crops of two photographs": (photographs(32, seed=0), photographs(200, seed=2)),
        "Fashion-MNIST pictures": (clothes(splits.train, 32), clothes(splits.test, 200)),
    }.items():
        batches, rows = list(calibration.split(8)), samples.split(1)
        measure("ResNet-50", model, exporter, RESNET_RECIPES, inputs, batches, rows, rows[0])


def distilbert():
    model, texts = text_classifier(DISTILBERT).eval(), definitions()
    tokenizer = from_pretrained("AutoTokenizer", DISTILBERT, "model.name")

    def encode(batch, padding=True):
        options = {"max_length": 64, "truncation": True, "return_token_type_ids": False}
        return dict(tokenizer(batch, padding=padding, return_tensors="pt", **options))

    batches = [encode(texts[start : start + 16]) for start in range(0, 64, 16)]
    samples, timed = [encode([text]) for text in texts[-300:]], encode(texts[:1], "max_length")
    exporter, recipes = OnnxExporter(), DISTILBERT_RECIPES
    measure("DistilBERT", model, exporter, recipes, "definitions", batches, samples, timed)


def main():
    torch.set_num_threads(1)
    print(f"{processor()} Batch 1 and one thread, at 224 px or 64 tokens.\n")
    print("| Model | Recipe | Times smaller | Float ms | int8 ms | Speed-up | Same top class |")
    print("|---|---|---|---|---|---|---|")
    for benchmark in (resnet, distilbert):
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()


if __name__ == "__main__":
    main()
