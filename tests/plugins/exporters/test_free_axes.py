"""Which sizes a file takes, and what is said when it can't."""

import inspect

import onnxruntime as ort
import pytest
import torch
from torch import nn

from runner.errors import UserError
from runner.exporting.contract import Signature
from runner.exporting.free_axes import add_free_axes
from runner.workload.batch_axes import find_batch_axes
from runner.workload.data_sizes import DataSizes
from runner_plugins.exporters.onnx import OnnxExporter
from tests.plugins.exporters.networks import distance
from tests.project.shapes import noise


def signature_of(model, batches, setting="auto"):
    axes = find_batch_axes(model.eval(), batches[0])
    sizes = DataSizes(batches[0], axes)
    sizes.read(batches)
    checks = tuple(sizes.other_sizes)
    of_data = Signature(batch=axes.axes, required=frozenset(sizes.varying), checks=checks)
    return add_free_axes(of_data, setting, model, batches[0])


def export(model, batches, path, setting="auto"):
    signature = signature_of(model, batches, setting)
    return OnnxExporter().export(model, batches[0], batches, path, signature)


def declared(path):
    return {entry.name: entry.shape for entry in ort.InferenceSession(path).get_inputs()}


def line_of(model, code):
    lines, first = inspect.getsourcelines(type(model))
    return first + next(number for number, line in enumerate(lines) if code in line)


class Masked(nn.Conv2d):
    def forward(self, image, mask):
        return super().forward(image * mask[:, None])


MASKED = [(noise(2, 3, 8, 8), noise(2, 8, 8))]


def test_a_named_axis_frees_those_that_are_tied_to_it(path):
    model = Masked(3, 4, 3)
    export(model, MASKED, path, {"image": [-1]})
    assert declared(path) == {"image": ["batch", 3, 8, "width"], "mask": ["batch", 8, "width"]}
    wide = (noise(1, 3, 8, 13), noise(1, 8, 13))
    assert distance(OnnxExporter().open(path, 1), model, wide) < 1e-5


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"imag": [2]}, 'no input "imag". Did you mean "image"'), ({"mask": [3]}, "has no axis 3")],
)
def test_an_axis_that_is_not_there_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        signature_of(Masked(3, 4, 3), MASKED, setting)


def test_all_leaves_fixed_what_the_model_does_not_take():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(2), nn.Linear(36, 2))
    assert signature_of(model, [noise(2, 3, 8, 8)], "all").optional == set()


class Loop(nn.Linear):
    def forward(self, x):
        total = 0
        for step in range(x.shape[1]):
            total = total + super().forward(x[:, step])
        return total


def test_a_loop_over_a_length_fails_the_export_only_if_the_length_varies(path):
    model = Loop(3, 2)
    report = export(model, [noise(2, 4, 3)], path, "all")
    assert declared(path) == {"input": ["batch", 4, 3]}
    assert 'Axis 1 of "input" is fixed at 4' in report.notes[0]
    with pytest.raises(UserError, match="into a constant") as caught:
        export(model, [noise(2, 4, 3), noise(2, 5, 3)], path)
    assert f"test_free_axes.py, line {line_of(model, 'for step')} " in str(caught.value)


class SizeBranch(nn.Linear):
    def forward(self, x):
        if x.shape[1] > 5:
            x = -x
        return super().forward(x)


def test_a_file_that_is_wrong_at_the_second_size_is_discarded(path):
    with pytest.raises(RuntimeError, match=r"test_free_axes.py, line .* \(\[2, 9, 3\]\).* a size"):
        export(SizeBranch(3, 2), [noise(2, 4, 3), noise(2, 9, 3)], path)
    assert not path.exists()


class Eigenvalues(nn.Linear):
    def forward(self, x):
        values = torch.linalg.eigvalsh(x)
        return super().forward(values)


def test_an_operator_that_onnx_lacks_is_named_with_its_line(path):
    model = Eigenvalues(3, 2)
    with pytest.raises(UserError, match=f"line {line_of(model, 'eigvalsh')} .*other operators"):
        export(model, [noise(2, 3, 3)], path)


def text(length, prefix=""):
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, -1] = 0
    return {
        f"{prefix}input_ids": torch.randint(1, 30, (2, length)),
        f"{prefix}attention_mask": mask,
    }


def bert(hf):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = hf.BertModel(hf.BertConfig(vocab_size=30, num_hidden_layers=1, **sizes))
    return model, [text(length) for length in (5, 7, 12)]


def t5(hf):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=30, use_cache=False, attn_implementation="eager", **sizes)
    lengths = [(5, 5), (7, 3), (4, 11)]
    return hf.T5ForConditionalGeneration(config), [
        text(a) | text(b, "decoder_") for a, b in lengths
    ]


def detr(hf):
    sizes = {"ffn_dim": 8, "layers": 1, "attention_heads": 2}
    config = hf.DetrConfig(
        backbone_config=hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
        num_queries=5,
        d_model=8,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
    )
    batches = []
    for size in [(32, 32), (24, 48), (53, 37)]:
        mask = torch.ones(2, *size, dtype=torch.int64)
        mask[1, :, -9:] = 0
        batches.append({"pixel_values": noise(2, 3, *size), "pixel_mask": mask})
    return hf.DetrForObjectDetection(config), batches


@pytest.mark.optional
@pytest.mark.parametrize("make", [bert, t5, detr])
def test_transformers_take_a_size_that_the_export_has_not_seen(make, path):
    torch.manual_seed(0)
    model, batches = make(pytest.importorskip("transformers"))
    export(model, batches[:2], path)
    assert distance(OnnxExporter().open(path, 1), model, batches[2]) < 1e-4
