"""All that a plugin may import from `runner`: a method, kernel, objective, exporter or data source.

Our own plugins keep to it too. `__all__` groups the names by the kind of plugin that needs them.
"""

from runner.compression.attached.weights import CompressedWeight, compressed_weights
from runner.compression.format.storage import narrowest
from runner.compression.format.tensor_files import write_tensors
from runner.compression.lifecycle import detach
from runner.compression.methods import (
    CalibrationStats,
    Codec,
    GroupSize,
    Need,
    Pruner,
    Ranking,
    Reader,
    Slimmer,
    State,
)
from runner.compression.runtime.convert import reset_runtime
from runner.compression.runtime.dispatch import has_own_forward
from runner.compression.runtime.kernels import Fusion, Kernel, KernelLayer
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.activations import (
    MIN_TOKEN_SCALE,
    InputTransform,
    apply_input,
    fake_quantize,
    input_grid,
    token_scales,
)
from runner.compression.tensor.calls import (
    Decode,
    Inputs,
    OpenDecoder,
    call,
    call_arguments,
    leaves_and_structure,
    main_output,
    map_tensors,
    replace_tensors,
    tensor_paths,
    tensors,
)
from runner.compression.tensor.layers import Layer, layers_of
from runner.compression.tensor.on_demand import Spool
from runner.compression.tensor.packed import (
    PackedInput,
    PackedWeight,
    clip,
    from_matrix,
    per_column,
    round_to_fp16,
    row_count,
    straight_through,
    to_matrix,
)
from runner.compression.tensor.precision import half_type, in_type_of
from runner.compression.trials import Allowance, Option, Trial
from runner.console import FILE_ONLY
from runner.console.progress import track
from runner.console.text import first_few
from runner.data.source import DataInfo, DataSource, GuideRequest, InputGuide, NewInputs, Splits
from runner.errors import UserError, refuse, require, require_extra, suggest
from runner.exporting.check import CheckedBatch, WrongOutputsError, check_outputs, output_error
from runner.exporting.contract import Exporter, ExportReport, Session, Signature
from runner.exporting.names import input_names, output_names
from runner.exporting.prepared import PreparedModel, as_float32, prepare_export, run_model
from runner.exporting.quiet import silence_libraries
from runner.exporting.source_lines import failing_line, forward_line
from runner.exporting.state import StateEntry, state_by_tensor
from runner.parsing.schema import Count, Positive, Range, structure
from runner.parsing.text import read_text
from runner.registry import register_kernel, register_method, register_objective
from runner.system.atomic import atomic_files, atomic_path
from runner.system.clock import add_time, untimed
from runner.workload.generation import Generation, Prompt, Written
from runner.workload.logits import as_logits, by_channel, one_per_class
from runner.workload.model_task import ModelTask, model_task, set_model_task
from runner.workload.objective import IGNORED, Agreement, Kept, Objective, has_target, sum_and_count
from runner.workload.origin import WeightsOrigin, set_weights_origin
from runner.workload.placement import load_on_demand

__all__ = [  # noqa: RUF022
    # Methods
    "Allowance",
    "CalibrationStats",
    "Codec",
    "GroupSize",
    "InputTransform",
    "Layer",
    "Need",
    "Option",
    "Pruner",
    "Ranking",
    "Reader",
    "Slimmer",
    "State",
    "Trial",
    "apply_input",
    "clip",
    "fake_quantize",
    "per_column",
    "register_method",
    "round_to_fp16",
    "straight_through",
    # Kernels
    "Fusion",
    "Kernel",
    "KernelLayer",
    "RuntimeMode",
    "from_matrix",
    "has_own_forward",
    "register_kernel",
    "to_matrix",
    # Exporters
    "CheckedBatch",
    "CompressedWeight",
    "ExportReport",
    "Exporter",
    "PreparedModel",
    "Session",
    "Signature",
    "as_float32",
    "WrongOutputsError",
    "check_outputs",
    "compressed_weights",
    "detach",
    "half_type",
    "in_type_of",
    "failing_line",
    "forward_line",
    "input_names",
    "output_error",
    "output_names",
    "prepare_export",
    "reset_runtime",
    "silence_libraries",
    "Spool",
    "StateEntry",
    "layers_of",
    "narrowest",
    "run_model",
    "state_by_tensor",
    "add_time",
    "untimed",
    "write_tensors",
    # Data sources
    "DataInfo",
    "DataSource",
    "GuideRequest",
    "InputGuide",
    "NewInputs",
    "Splits",
    "read_text",
    # Objectives
    "IGNORED",
    "Agreement",
    "Kept",
    "Objective",
    "as_logits",
    "by_channel",
    "has_target",
    "main_output",
    "one_per_class",
    "register_objective",
    "sum_and_count",
    # Models
    "Generation",
    "ModelTask",
    "Prompt",
    "Written",
    "load_on_demand",
    "model_task",
    "WeightsOrigin",
    "set_model_task",
    "set_weights_origin",
    # Shared: packed weights and quantized inputs
    "MIN_TOKEN_SCALE",
    "PackedInput",
    "PackedWeight",
    "input_grid",
    "row_count",
    "token_scales",
    # Shared: batches and nested tensors
    "Decode",
    "Inputs",
    "OpenDecoder",
    "call_arguments",
    "call",
    "leaves_and_structure",
    "map_tensors",
    "replace_tensors",
    "tensor_paths",
    "tensors",
    # Shared: checked settings and errors
    "Count",
    "Positive",
    "Range",
    "UserError",
    "refuse",
    "require",
    "require_extra",
    "structure",
    "suggest",
    # Shared: files and the console
    "FILE_ONLY",
    "atomic_files",
    "atomic_path",
    "first_few",
    "track",
]
