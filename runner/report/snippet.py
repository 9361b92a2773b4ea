"""Write the script in a run's README: prepare a sample, run an exported file, read its answer."""

from collections.abc import Mapping

import attrs
from torch import Tensor

from runner.data.source import InputGuide
from runner.workload.objective import Objective

_START = """\
import json
from pathlib import Path

import numpy as np

info = json.loads(Path("model_info.json").read_bytes())
"""


@attrs.frozen(kw_only=True, eq=False)
class ModelInterface:
    """What the model takes and returns, by the names that exported files use.

    Attributes:
        inputs, outputs: those of the batch that was timed.
        one_sample: the inputs as a batch of 1, which every exported file takes.
        guide: how the data becomes the inputs; None if its source does not say.
        reads_new_inputs: whether `predict.input` is known to work for this data.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    one_sample: Mapping[str, Tensor]
    guide: InputGuide | None
    reads_new_inputs: bool
    objective: Objective


@attrs.frozen(kw_only=True)
class FileCall:
    """An exporter's `snippet` for one of its files, and the packages that it needs."""

    file: str
    code: str
    packages: tuple[str, ...]


def script(interface: ModelInterface, call: FileCall) -> str:
    """Return the whole script. It runs as it is, on a stand-in for the user's sample."""
    guide = interface.guide
    if guide is not None and guide.code is not None:
        preparing = guide.code
    else:
        preparing = _stand_in_inputs(interface.one_sample)
    parts = [_START, preparing, call.code, _answer(interface) + "print(answer)\n"]
    return "\n".join(parts)


def packages(interface: ModelInterface, call: FileCall) -> list[str]:
    guide = interface.guide
    own = guide.packages if guide is not None else ()
    return sorted({"numpy", *own, *call.packages})


def type_name(tensor: Tensor) -> str:
    """Name a tensor's type as exported files have it."""
    if tensor.is_floating_point():
        return "float32"
    return str(tensor.dtype).removeprefix("torch.")


def _stand_in_inputs(inputs: Mapping[str, Tensor]) -> str:
    arrays = [f'np.ones({list(tensor.shape)}, "{type_name(tensor)}")' for tensor in inputs.values()]
    return (
        f"sample = [{', '.join(arrays)}]  # Yours, prepared as in training\n"
        f"inputs = dict(zip({list(inputs)}, sample))\n"
    )


def _answer(interface: ModelInterface) -> str:
    if len(interface.outputs) != 1:
        return f"answer = dict(zip({list(interface.outputs)}, outputs))\n"
    objective = interface.objective
    if not objective.has_classes:
        return "answer = outputs[0]\n"

    (scores,) = interface.outputs.values()
    if scores.ndim < 2 or scores.shape[1:] == (1,):
        count = 2
        threshold = 0.5 if objective.form.kind == "probabilities" else 0
        classes = f"(outputs[0].ravel() > {threshold}).astype(int)"
    else:
        count = scores.shape[objective.form.axis]
        classes = f"outputs[0].argmax({objective.form.axis})"
    if len(objective.labels or ()) < count:
        return f"answer = {classes}\n"
    return f'answer = np.array(info["labels"])[{classes}]\n'
