"""All that a method, kernel, exporter, data source, model or callback may import from `runner`.

Our own plugins keep to it too. docs/extending.md says which names each kind of plugin needs.
"""

from runner.compression.attached.weights import compressed_weights
from runner.compression.lifecycle import detach
from runner.compression.methods import CalibrationStats, Codec, Need, Pruner, State
from runner.compression.runtime.convert import reset
from runner.compression.runtime.dispatch import has_own_forward
from runner.compression.runtime.kernels import Fusion, Kernel, KernelLayer
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.activations import (
    InputTransform,
    apply_input,
    fake_quantize,
    input_grid,
)
from runner.compression.tensor.calls import (
    Inputs,
    arguments,
    call,
    map_tensors,
    replace_tensors,
    tensors,
)
from runner.compression.tensor.layers import Layer
from runner.compression.tensor.packed import (
    PackedInput,
    PackedWeight,
    clip,
    from_matrix,
    per_column,
    round_to_fp16,
    straight_through,
    to_matrix,
)
from runner.console import FILE_ONLY
from runner.console.progress import track
from runner.data.source import DataInfo, DataSource, NewInputs, Splits
from runner.errors import UserError, refuse, require, suggest
from runner.exporting.check import difference, tolerance
from runner.exporting.contract import Exporter, ExportReport, Session
from runner.parsing.schema import Count, Positive, Range, structure
from runner.parsing.text import read_text
from runner.registry import register_kernel, register_method
from runner.system.atomic import atomic_path

__all__ = [
    "FILE_ONLY",
    "CalibrationStats",
    "Codec",
    "Count",
    "DataInfo",
    "DataSource",
    "ExportReport",
    "Exporter",
    "Fusion",
    "InputTransform",
    "Inputs",
    "Kernel",
    "KernelLayer",
    "Layer",
    "Need",
    "NewInputs",
    "PackedInput",
    "PackedWeight",
    "Positive",
    "Pruner",
    "Range",
    "RuntimeMode",
    "Session",
    "Splits",
    "State",
    "UserError",
    "apply_input",
    "arguments",
    "atomic_path",
    "call",
    "clip",
    "compressed_weights",
    "detach",
    "difference",
    "fake_quantize",
    "from_matrix",
    "has_own_forward",
    "input_grid",
    "map_tensors",
    "per_column",
    "read_text",
    "refuse",
    "register_kernel",
    "register_method",
    "replace_tensors",
    "require",
    "reset",
    "round_to_fp16",
    "straight_through",
    "structure",
    "suggest",
    "tensors",
    "to_matrix",
    "tolerance",
    "track",
]
