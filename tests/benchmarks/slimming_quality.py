"""What slimming costs a pretrained model without training, by the multiplications that it saves.

python -m tests.benchmarks.slimming_quality distilbert SST2_FOLDER [SAMPLES]
python -m tests.benchmarks.slimming_quality resnet50 PHOTO_FOLDER [SAMPLES]

The folders hold train.csv and val.csv (`text`, and a `label` that is "positive" or not), or train/
and val/ with photographs. SAMPLES of `train` are for calibration, and all of `val` for the score.
The widths are those with the least predicted error for their multiplications.
"""

import csv
import random
import sys
import time
from pathlib import Path

import torch
from PIL import Image

from runner.compression.slimming.coupling import find_channels
from runner.compression.slimming.refit import slimmed_copy
from runner.compression.slimming.statistics import measure_channels
from runner.compression.tensor.calls import call, main_output, map_tensors
from runner_plugins.methods.slim import Slim
from runner_plugins.models.hub import from_pretrained
from runner_plugins.models.hugging_face import image_classifier, text_classifier

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
MULTIPLE = 16


def some(items, count):
    return random.Random(0).sample(items, min(count or len(items), len(items)))


def sentences(folder, split, count=None):
    tokenizer = from_pretrained("AutoTokenizer", DISTILBERT, "model.name")
    with (folder / f"{split}.csv").open(encoding="utf-8") as file:
        rows = sorted(some(list(csv.DictReader(file)), count), key=lambda row: len(row["text"]))
    texts = [row["text"] for row in rows]
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batches = [dict(tokenizer(texts[at : at + 32], **options)) for at in range(0, len(rows), 32)]
    return batches, torch.tensor([int(row["label"] == "positive") for row in rows])


def photographs(folder, split, count=None):
    prepare = from_pretrained("AutoImageProcessor", RESNET, "model.name", backend="pil")
    files = some(sorted((folder / split).glob("*/*")), count)
    images = prepare([Image.open(file).convert("RGB") for file in files], return_tensors="pt")
    return list(images["pixel_values"].split(10)), None


# By name: the model, its data, the default number of samples, and the savings to try.
MODELS = {
    "distilbert": (lambda: text_classifier(DISTILBERT), sentences, 512, (2.7, 4.5)),
    "resnet50": (lambda: image_classifier(RESNET), photographs, 300, (1.25, 1.6)),
}


def cheapest_widths(stats, saving):
    """Raise the price of a multiplication, until `saving` times fewer are left."""
    channels = stats.channels

    def macs(widths):
        return sum(channels.macs(widths).values())

    whole = macs({})
    per_unit = {group: whole - macs({group.name: group.width - 1}) for group in channels.free}
    price = 1e-18
    while True:
        widths = {}
        for group, unit_macs in per_unit.items():
            step = group.step(MULTIPLE)
            options = torch.arange(step, group.width + 1, step)
            costs = stats.rankings[group.name].errors[options] + price * unit_macs * options
            widths[group.name] = int(options[costs.argmin()])
        if macs(widths) <= whole / saving:
            return widths
        price *= 1.03


@torch.no_grad()
def top_classes(model, batches):
    return torch.cat([main_output(call(model, batch)).argmax(1) for batch in batches])


def main(name, folder, samples=None):
    build, read, default_samples, savings = MODELS[name]
    model = build().eval()
    calibration, _ = read(Path(folder), "train", int(samples or default_samples))
    validation, labels = read(Path(folder), "val")
    expected = top_classes(model, validation)
    if labels is not None:
        print(f"float: accuracy {(expected == labels).float().mean():.3f}")

    start = time.process_time()
    channels = find_channels(model, map_tensors(lambda tensor: tensor[:2], calibration[0]))
    slimmers = {group.name: Slim() for group in channels.free}
    stats = measure_channels(model, channels, calibration, slimmers)
    print(f"tracing, measuring and ranking: {time.process_time() - start:.0f} CPU seconds")

    for saving in savings:
        widths = cheapest_widths(stats, saving)
        start = time.process_time()
        slimmed = slimmed_copy(model, stats, widths)
        seconds = time.process_time() - start
        found = top_classes(slimmed, validation)
        line = f"{saving}x fewer: agreement {(found == expected).float().mean():.3f}"
        if labels is not None:
            line += f", accuracy {(found == labels).float().mean():.3f}"
        print(f"{line}, refit {seconds:.0f} CPU seconds, widths {list(widths.values())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
