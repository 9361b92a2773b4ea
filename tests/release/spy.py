"""A user's method and kernel, which write down what their hooks receive. Tensors show as shapes."""

import json
from pathlib import Path

import attrs
import torch

import runner


def note(name, source, fields="", **more):
    seen = {field: getattr(source, field) for field in fields.split()} | more
    text = json.dumps(seen, default=lambda value: getattr(value, "shape", str(value)))
    Path(f"{name}.json").write_text(text)


@runner.register_method("spy")
@attrs.frozen
class Signs(runner.Codec):
    bits = 1

    def needs(self):
        return {"hessian", "sensitivity"}

    def allocate(self, layer):
        note("layer", layer, "kind shape axis rows columns kernel_size hidden_input")
        return {"own": torch.zeros(3)}

    def fit(self, matrix, state, evidence):
        note("state", state, "progress mask", own=state["own"], layer=state.layer.kind)
        note("evidence", evidence, "hessian sensitivity memo")
        return matrix

    def encode(self, matrix, state):
        codes, table = (matrix > 0).to(torch.uint8), torch.tensor([[-0.1, 0.1]])
        return runner.PackedWeight(shape=matrix.shape, bits=1, codes=codes, table=table)


@runner.register_kernel("spy")
class Watching(runner.Kernel):
    @classmethod
    def refusal(cls, layer):
        if layer.input is not None:
            note("kernel_layer", layer, "kind shared", module=layer.module.out_features)
            note("input", layer.input, "kind scale zero_point threshold pad_value")
            levels = "values table table_rows scale zero_point group_size"
            note("packed", layer.packed, f"shape axis dtype bits codes mask {levels}")
        return "it only watches"
