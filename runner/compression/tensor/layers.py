"""Which weights can be compressed, and what a method may know about them."""

import math
from typing import Literal

import attrs
from torch import nn

Kind = Literal["linear", "convolution", "transposed convolution", "embedding", "attention"]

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
}
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
SUPPORTED_NAMES = (*(cls.__name__ for cls in _KINDS), "Conv1D")


@attrs.frozen
class Layer:
    """One weight of a module. Methods see it as a [rows, columns] matrix, a row per output.

    `attention` covers all projections of `MultiheadAttention`: it reads their weights directly.
    """

    kind: Kind
    shape: tuple[int, ...]
    axis: int = 0

    @property
    def rows(self) -> int:
        return self.shape[self.axis]

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // self.rows

    @property
    def kernel_size(self) -> int:
        """Weights per pair of input and output channel; these are neighbours in a row."""
        return math.prod(self.shape[2:])

    @property
    def hidden_input(self) -> str | None:
        """Why the input that this weight multiplies can't be seen or changed; None if it can."""
        if self.kind == "embedding":
            return "an embedding's input is indices"
        if self.kind == "attention":
            return "attention does not expose the inputs of its projections"
        return None


def _is_transposed_linear(cls: type) -> bool:
    """Recognize Hugging Face's `Conv1D` by name, so that transformers need not be installed."""
    return any(
        base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")
        for base in cls.__mro__
    )


def may_be_supported(cls: type) -> bool:
    """Tell whether `cls` is a supported layer, or a base class of one."""
    related = any(issubclass(cls, known) or issubclass(known, cls) for known in _KINDS)
    return related or _is_transposed_linear(cls)


def layers_of(module: nn.Module, parent: nn.Module | None = None) -> dict[str, Layer]:
    """Describe the module's compressible weights, by parameter name.

    `parent` tells the output projection of `MultiheadAttention` from any other linear layer.
    """
    if unsupported_reason(module):
        return {}
    shapes = {name: tuple(weight.shape) for name, weight in _weights(module).items()}
    if _is_transposed_linear(type(module)):
        return {"weight": Layer("linear", shapes["weight"], axis=1)}

    kind = next(kind for cls, kind in _KINDS.items() if isinstance(module, cls))
    if kind == "linear" and isinstance(parent, nn.MultiheadAttention):
        kind = "attention"
    axis = 0
    if kind == "transposed convolution":
        axis = 1
    return {name: Layer(kind, shape, axis) for name, shape in shapes.items()}


def unsupported_reason(module: nn.Module) -> str | None:
    """Say why no method can compress the module, or return None if one can."""
    if not isinstance(module, tuple(_KINDS)) and not _is_transposed_linear(type(module)):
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
    names: tuple[str, ...] = ("weight",)
    if isinstance(module, nn.MultiheadAttention):
        names = _PROJECTIONS
    weights = {name: module._parameters.get(name) for name in names}
    return {name: weight for name, weight in weights.items() if weight is not None}
