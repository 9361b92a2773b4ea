"""Score a run's exported files beside its packed one. It skips the race, which takes the longest.

python -m tests.benchmarks.export_scores [unet] OVERRIDES

`unet` stands for a small U-Net that learns to outline digits.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import runner
from runner.pipeline.stages.export import ExportedFile, export
from runner.runs import artifacts
from runner.workload.origin import original_bytes


def block(incoming, outgoing):
    layers = []
    for width in (incoming, outgoing):
        layers += [nn.Conv2d(width, outgoing, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm2d(outgoing), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.middle = block(1, 16), block(16, 32), block(32, 64)
        self.up2, self.up1 = nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 16, 2, 2)
        self.join2, self.join1, self.head = block(64, 32), block(32, 16), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        first = self.down1(x)
        second = self.down2(functional.max_pool2d(first, 2))
        x = self.middle(functional.max_pool2d(second, 2))
        x = self.join2(torch.cat([self.up2(x), second], 1))
        return self.head(self.join1(torch.cat([self.up1(x), first], 1)))


def unet_overrides():
    """Noisy digits of 16 px, whose pixels are background, edge or stroke."""
    path = Path("outlines.npz")
    if not path.exists():
        digits = torch.tensor(load_digits().images[:1000, None] / 16, dtype=torch.float32)
        clean = functional.interpolate(digits, 16, mode="bilinear").numpy()
        noisy = clean + np.random.default_rng(0).normal(0, 0.1, clean.shape).astype(np.float32)
        labels = np.digitize(clean[:, 0], [0.2, 0.6])
        splits = {"train": slice(600), "val": slice(600, 650), "test": slice(650, None)}
        arrays = {f"x_{name}": noisy[rows] for name, rows in splits.items()}
        np.savez(path, **arrays, **{f"y_{name}": labels[rows] for name, rows in splits.items()})
    model = ["~model", "+model._target_=tests.benchmarks.export_scores.UNet"]
    return [*model, "data=npz", f"data.path={path}", "data.batch_size=16", "trainer.max_epochs=2"]


def main(words):
    if words[:1] == ["unet"]:
        words = [*unet_overrides(), *words[1:]]
    job = runner.Runner(runner.compose(words))
    model = job.optimize()
    context = job._context
    with job._using_model():
        float_model = context.saved_models.float_model(context.settings).eval()
        context.scorer.compare_with(lambda: float_model)
        packed = context.scorer.evaluate(model)
        print(f"packed: {packed.score:.4f} on {packed.answers.samples} samples", flush=True)
        for name, file in export(model, job.directory, context.exporters, context.backends).items():
            if not isinstance(file, ExportedFile):
                print(f"{name}: {file.error}")
                continue
            written = file.artifact
            size = artifacts.size(written.folder, written.file, written.parts)
            with file.backend.as_module() as module:
                score = context.scorer.evaluate(module, on_cpu=True).score
            print(
                f"{written.file}: {score:.4f}, {original_bytes(float_model) / size:.2f} times "
                f"smaller, {written.report.error:.1%} from the packed model's outputs, "
                f"in float: {list(written.report.unfused)}"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
