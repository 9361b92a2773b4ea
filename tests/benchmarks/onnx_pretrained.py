"""Two pretrained Hugging Face models as int8 ONNX files: size, speed and agreement with float.

python -m tests.benchmarks.onnx_pretrained [resnet50] [distilbert]

Each goes through the command, on inputs that its float model has labelled, so the file's accuracy
is its agreement. Needs the `hf` extra, both models, and Debian's dict-devil.
"""

import csv
import gzip
import re
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

from runner_plugins.models.hub import from_pretrained
from runner_plugins.models.hugging_face import image_classifier, text_classifier
from tests.benchmarks.onnx_resnet18 import crops, processor
from tests.command import run

RESNET = "microsoft/resnet-50"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def resnet50(folder):
    model = image_classifier(RESNET).eval()
    prepare = from_pretrained("AutoImageProcessor", RESNET, "model.name", backend="pil")
    for split, count, seed in (("train", 32, 0), ("val", 4, 1), ("test", 200, 2)):
        for number, crop in enumerate(crops(count, seed)):
            image = Image.fromarray((crop * 255).round().byte().permute(1, 2, 0).numpy())
            label = int(model(**prepare(image, return_tensors="pt")).logits.argmax())
            (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
            image.save(folder / split / str(label) / f"{number}.png")
    return "200 crops of scikit-learn's two photographs", ()


def distilbert(folder):
    text = gzip.decompress(Path("/usr/share/dictd/devil.dict.dz").read_bytes()).decode("latin-1")
    found = re.findall(r"^[A-Z-]{2,}, [a-z.]+ +(.+?)\n\n", text, re.MULTILINE | re.DOTALL)
    texts = [" ".join(entry.split()) for entry in found]
    model = text_classifier(DISTILBERT).eval()
    tokenizer = from_pretrained("AutoTokenizer", DISTILBERT, "model.name")
    for split, part in (("train", texts[:64]), ("val", texts[64:72]), ("test", texts[-300:])):
        with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "label"])
            for line in part:
                tokens = tokenizer(line, max_length=64, truncation=True, return_tensors="pt")
                label = int(model(tokens["input_ids"]).logits.argmax())
                writer.writerow([line, model.config.id2label[label]])
    return "300 definitions from The Devil's Dictionary", ("data.length=64",)


def main():
    print(f"{processor()} Batch 1 and one thread, at 224 px or 64 tokens.\n")
    print(
        "| Experiment | Times smaller | Float ms | int8 ms | Speed-up | Same top class | Inputs |"
    )
    print("|---|---|---|---|---|---|---|")
    for make in (resnet50, distilbert):
        if sys.argv[1:] and make.__name__ not in sys.argv:
            continue
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            (data := Path(scratch, "data")).mkdir()
            inputs, arguments = make(data)
            result = run(
                scratch, f"experiment={make.__name__}", "data.path=data", *arguments
            ).result
        baseline, file = result["baseline"], result["export"]
        assert baseline["score"] == 1, "the labels are not the float model's"
        print(
            f"| `{make.__name__}` | {baseline['bytes'] / file['bytes']:.2f} "
            f"| {baseline['latency_ms']:.0f} | {file['latency_ms']:.0f} "
            f"| {baseline['latency_ms'] / file['latency_ms']:.2f} "
            f"| {file['score']:.1%} (packed: {result['optimized']['score']:.1%}) | {inputs} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
