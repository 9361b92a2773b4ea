"""Which weights can be compressed, and what a method may know about them."""

import math
from typing import Literal

import attrs
from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils.parametrize import ParametrizationList

from runner.compression.tensor.packed import row_count

Kind = Literal[
    "linear", "convolution", "transposed convolution", "embedding", "attention", "recurrent", "raw"
]

_KINDS: dict[type, Kind] = {
    nn.Linear: "linear",
    nn.Conv1d: "convolution",
    nn.Conv2d: "convolution",
    nn.Conv3d: "convolution",
    nn.ConvTranspose1d: "transposed convolution",
    nn.ConvTranspose2d: "transposed convolution",
    nn.ConvTranspose3d: "transposed convolution",
    nn.Embedding: "embedding",
    nn.EmbeddingBag: "embedding",
    nn.MultiheadAttention: "attention",
    nn.LSTM: "recurrent",
    nn.GRU: "recurrent",
    nn.RNN: "recurrent",
    nn.LSTMCell: "recurrent",
    nn.GRUCell: "recurrent",
    nn.RNNCell: "recurrent",
}
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
SUPPORTED_NAMES = (*(cls.__name__ for cls in _KINDS), "Conv1D")
# Pickled models hold the axis of each raw weight, by its name, in this attribute.
_RAW_AXES = "_raw_weight_axes"


@attrs.frozen
class Layer:
    """One weight of a module. Methods see it as a [rows, columns] matrix, a row per output.

    `attention` covers all projections of `MultiheadAttention`: it reads their weights directly.
    `raw` is a parameter that a module of any other type passes to a function, as fused experts do.
    A negative `axis` means a stack of matrices: see `to_matrix`.
    """

    kind: Kind
    shape: tuple[int, ...]
    axis: int = 0

    @property
    def rows(self) -> int:
        return row_count(self.shape, self.axis)

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // self.rows

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """A convolution's window; empty for any other weight."""
        if self.axis < 0:
            return ()
        return self.shape[2:]

    @property
    def kernel_size(self) -> int:
        """Weights per pair of input and output channel; these are neighbours in a row."""
        return math.prod(self.kernel_shape)

    @property
    def hidden_input(self) -> str | None:
        """Why the input that this weight multiplies can't be changed; None if it can."""
        if self.kind == "recurrent":
            return "a recurrent layer does not expose the inputs of its steps"
        return self.unseen_input

    @property
    def unseen_input(self) -> str | None:
        """Why calibration can't even measure that input; None if it can."""
        if self.kind == "embedding":
            return "an embedding's input is indices"
        if self.kind == "attention":
            return "attention does not expose the inputs of its projections"
        if self.kind == "raw":
            return "the module passes this weight to a function itself"
        return None


def _is_transposed_linear(cls: type) -> bool:
    """Recognize Hugging Face's `Conv1D` by name, so that transformers need not be installed."""
    return any(
        base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")
        for base in cls.__mro__
    )


def is_layer_type(cls: type) -> bool:
    """Tell whether `cls` is one of the layers whose weights are known by name."""
    return issubclass(cls, tuple(_KINDS)) or _is_transposed_linear(cls)


def may_be_supported(cls: type) -> bool:
    """Tell whether `cls` is a supported layer, a base class of one, or may hold raw weights."""
    is_base = any(issubclass(known, cls) for known in _KINDS)
    is_container = cls in (nn.ParameterList, nn.ParameterDict)
    is_custom = issubclass(cls, nn.Module) and not cls.__module__.startswith("torch.")
    return is_layer_type(cls) or is_base or is_container or is_custom


def raw_candidates(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that could be raw weights. Only watching a call tells which are."""
    if is_layer_type(type(module)) or isinstance(module, ParametrizationList | ScriptModule):
        return {}
    return {
        name: parameter
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.dim() > 1 and parameter.is_floating_point()
    }


def declare_raw_weight(module: nn.Module, name: str, axis: int) -> None:
    """Make `layers_of` list this parameter, with its outputs on `axis`."""
    vars(module)[_RAW_AXES] = {**_raw_axes(module), name: axis}


def _raw_axes(module: nn.Module) -> dict[str, int]:
    axes: dict[str, int] = vars(module).get(_RAW_AXES, {})
    return axes


def layers_of(module: nn.Module, parent: nn.Module | None = None) -> dict[str, Layer]:
    """Describe the module's compressible weights, by parameter name.

    `parent` tells the output projection of `MultiheadAttention` from any other linear layer.
    """
    if unsupported_reason(module):
        return {}
    shapes = {name: tuple(weight.shape) for name, weight in _weights(module).items()}
    kind = kind_of(module, parent)
    if kind == "raw":
        return {name: Layer(kind, shape, _raw_axes(module)[name]) for name, shape in shapes.items()}
    axis = 0
    if kind == "transposed convolution" or _is_transposed_linear(type(module)):
        axis = 1
    return {name: Layer(kind, shape, axis) for name, shape in shapes.items()}


def kind_of(module: nn.Module, parent: nn.Module | None = None) -> Kind:
    """Return the kind of a supported module's weights, also while a kernel holds them."""
    if _raw_axes(module):
        return "raw"
    if _is_transposed_linear(type(module)):
        return "linear"
    kind = next(kind for cls, kind in _KINDS.items() if isinstance(module, cls))
    if kind == "linear" and isinstance(parent, nn.MultiheadAttention):
        return "attention"
    return kind


def unsupported_reason(module: nn.Module) -> str | None:
    """Say why no method can compress the module, or return None if one can."""
    if not is_layer_type(type(module)) and not _raw_axes(module):
        return f"{type(module).__name__} is not a supported layer type"
    weights = _weights(module).values()
    if not weights:
        return "its weight is computed from other parameters; remove that parametrization first"
    if any(0 in weight.shape for weight in weights):
        return "its weight is empty"
    if any(weight.is_complex() for weight in weights):
        return "its weight is complex"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites its weight on every call"
    return None


def _weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights that are the module's own parameters, and not computed from others."""
    weights = {name: module._parameters.get(name) for name in _weight_names(module)}
    return {name: weight for name, weight in weights.items() if weight is not None}


def _weight_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, nn.MultiheadAttention):
        return _PROJECTIONS
    if isinstance(module, nn.RNNBase):
        return tuple(name for name in module._flat_weights_names if name.startswith("weight_"))
    if isinstance(module, nn.RNNCellBase):
        return ("weight_ih", "weight_hh")
    return tuple(_raw_axes(module)) or ("weight",)
