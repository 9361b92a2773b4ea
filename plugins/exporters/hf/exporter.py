"""Write the folder: the model's own files, a config that names each scheme, and the tensors."""

import copy
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.plugin_api import (
    Exporter,
    ExportReport,
    Inputs,
    Layer,
    PackedInput,
    PackedWeight,
    Signature,
    Spool,
    StateEntry,
    UserError,
    compressed_weights,
    layers_of,
    narrowest,
    require_extra,
    state_by_tensor,
    track,
    write_tensors,
)

from ...models.kept_files import copy_files
from ...models.shards import source_of, unlike_its_config_reason
from . import packing
from .check import check_schemes
from .packing import Scheme

# Many other architectures, such as T5, Falcon and OPT, read `weight` where a packed layer has none.
MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt_neox"),
    *("bert", "distilbert"),
)
_NOT_CHECKED = "compressed-tensors is not installed, so the weights were not read back."
_NO_TABLES = (
    "The format has no tables, so a table's entries are stored as codes of 8 bits. For a smaller "
    "folder, use quantize.grid=signed."
)
_SAVES_BYTES_ONLY = (
    "transformers needs the package compressed-tensors to load it, and decodes the weights to "
    "float32 on the CPU. So it is as fast there as the float model, and was not run."
)


class HfExporter(Exporter):
    """Writes the model's own codes. No runtime scores or times the folder."""

    suffix = ".hf"
    name = "hf"
    file_name = "hf"
    backend = None
    traces = False

    def __init__(self) -> None:
        require_extra("transformers", "hf")

    def unsupported_reason(
        self, model: nn.Module, weights: Mapping[str, tuple[Layer, PackedWeight]]
    ) -> str | None:
        reason = unlike_its_config_reason(model)
        if reason is not None:
            return reason
        pretrained: Any = model
        kind = pretrained.config.model_type
        is_compressed = bool(weights) or next(compressed_weights(model), None) is not None
        if is_compressed and kind not in MODEL_TYPES:
            known = ", ".join(MODEL_TYPES)
            return f'transformers is known to load packed weights for {known}, but not for "{kind}"'
        for name, (layer, weight) in weights.items():
            reason = packing.unsupported_reason(layer, weight)
            if reason is not None:
                return f'compressed-tensors has no form for "{name}", as {reason}'
        return None

    def inexact_reason(
        self, layer: Layer, weight: PackedWeight, packed_input: PackedInput | None
    ) -> str | None:
        return "its inputs stay float" if packed_input is not None else None

    def export(
        self,
        model: nn.Module,
        example: Inputs,
        calibration: Iterable[Inputs],
        path: Path,
        signature: Signature | None = None,
    ) -> ExportReport:
        reason = self.unsupported_reason(model, {})
        if reason is not None:
            raise UserError(f"A Hugging Face folder can't hold this model: {reason}.")
        path.mkdir(exist_ok=True)
        if source_of(model):
            copy_files(source_of(model), path)

        contents = _Contents(Spool(path.parent))
        for entry in track(state_by_tensor(model), "Writing tensors"):
            contents.add(entry)
        write_tensors(path / "model.safetensors", contents.tensors, {"format": "pt"})
        _config(model, contents.modules).save_pretrained(path)

        kernels = {
            name: f"int{scheme.bits}"
            for scheme, names in contents.modules.items()
            for name in names
        }
        notes = list(dict.fromkeys([_SAVES_BYTES_ONLY, *contents.notes]))
        error = 0.0
        if find_spec("compressed_tensors"):
            error = check_schemes(path / "model.safetensors", contents.modules, model)
        else:
            notes.append(_NOT_CHECKED)
        return ExportReport(kernels=kernels, unfused=contents.unfused, notes=notes, error=error)


@attrs.define
class _Contents:
    """The tensors so far, which wait in `spool`, and the modules of each scheme."""

    spool: Spool
    tensors: dict[str, Tensor] = attrs.field(factory=dict)
    modules: dict[Scheme, list[str]] = attrs.field(factory=dict)
    unfused: dict[str, str] = attrs.field(factory=dict)
    notes: list[str] = attrs.field(factory=list)

    def add(self, entry: StateEntry) -> None:
        if not entry.uses or entry.uses[0].packed.codes is None:
            self.tensors[entry.keys[0]] = self.spool.keep(_narrowed(entry.values()))
            self.unfused |= {use.name: "pruned floats are stored whole" for use in entry.uses}
            return
        first = entry.uses[0]
        reason = packing.unsupported_reason(layers_of(first.module)[first.parameter], first.packed)
        if reason is not None:
            raise UserError(f'compressed-tensors has no form for "{first.name}", as {reason}.')

        # transformers can neither load an embedding that has no `weight`, nor tie anything else.
        is_packed = len(entry.uses) == 1 and not isinstance(first.module, nn.Embedding)
        scheme, parts = packing.store(first.packed, is_packed=is_packed)
        kept = {name: self.spool.keep(_narrowed(part)) for name, part in parts.items()}
        for use in entry.uses:
            self.modules.setdefault(scheme, []).append(use.name)
            self.tensors |= {f"{use.name}.{name}": part for name, part in kept.items()}
            kept.pop("weight", None)
        if scheme.bits != first.packed.bits:
            self.notes.append(_NO_TABLES)
        elif scheme.bits < 8 and not is_packed:
            self.notes.append("Embeddings and tied weights take a byte for each code.")


def _narrowed(tensor: Tensor) -> Tensor:
    return narrowest(tensor) if tensor.is_floating_point() else tensor


def _config(model: Any, modules: Mapping[Scheme, list[str]]) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if hasattr(config.get_text_config(), "use_cache"):
        config.get_text_config().use_cache = True
    if not modules:
        return config
    # Loaded as bfloat16, the scales would be rounded.
    config.dtype = torch.float32
    groups = {
        f"group_{number}": scheme.as_config(names)
        for number, (scheme, names) in enumerate(modules.items())
    }
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": packing.PACKED,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }
    return config
