"""Write a GGUF file one tensor at a time, and hold it against the model in llama.cpp."""

import logging
import platform
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from runner.plugin_api import (
    Exporter,
    ExportReport,
    Inputs,
    Layer,
    OpenDecoder,
    PackedInput,
    PackedWeight,
    Session,
    Signature,
    UserError,
    WrongOutputsError,
    atomic_path,
    main_output,
    output_error,
    require,
    require_extra,
    run_model,
    state_by_tensor,
    track,
)

from . import architectures, blocks
from .architectures import GgufArchitecture
from .runtime import LlamaSession, find_library
from .vocabulary import Vocabulary

# llama.cpp rounds each layer's inputs to 8 bits, and its cache to 16.
_MAX_ERROR = 0.15
_NOT_RUN = "llama.cpp is not on the PATH, so the file was neither run, scored nor timed."
_NO_AVX2 = "This llama.cpp was built without AVX2. A build for this CPU is several times as fast."
_OWN_ROUNDING = "llama.cpp rounds inputs in its own way, whatever the rule says"


class GgufExporter(Exporter):
    """Writes the model's own codes. Its file is run only if llama.cpp is installed."""

    suffix = ".gguf"
    traces = False

    def __init__(self, candidates: Sequence[dict[str, Any]] = ()) -> None:
        require_extra("gguf", "gguf")
        require_extra("transformers", "gguf")
        self.candidates = candidates
        self._library = find_library()
        self.backend = "llama.cpp" if self._library else None

    def unsupported_reason(
        self, model: nn.Module, weights: Mapping[str, tuple[Layer, PackedWeight]]
    ) -> str | None:
        reason = architectures.unsupported_reason(model)
        if reason is not None:
            return reason
        for name, (layer, weight) in weights.items():
            reason = blocks.unsupported_reason(weight, layer.columns)
            if reason is not None:
                return f'no type holds "{name}", as {reason}'
        pretrained: Any = model
        try:
            return Vocabulary.of(model).unsupported_reason(pretrained.config.vocab_size)
        except UserError as error:
            return str(error)

    def inexact_reason(
        self, layer: Layer, weight: PackedWeight, packed_input: PackedInput | None
    ) -> str | None:
        return _OWN_ROUNDING if packed_input is not None else None

    def weight_bytes(self, layer: Layer, weight: PackedWeight) -> int:
        if blocks.unsupported_reason(weight, layer.columns):
            return 4 * layer.rows * layer.columns + 1  # more than in float, so never chosen
        return blocks.stored_bytes(weight, layer.rows * layer.columns)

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
            raise UserError(f"GGUF can't hold this model: {reason}.")
        with atomic_path(path) as draft:
            contents = _write(model, draft)
            error = 0.0
            if self._library is None:
                contents.notes.append(_NOT_RUN)
            else:
                error = _check(LlamaSession(self._library, draft, 1), model, example, contents)
        return ExportReport(
            kernels=contents.types, unfused=contents.unfused, notes=contents.notes, error=error
        )

    def open(self, path: Path, threads: int) -> Session:
        assert self._library is not None
        return LlamaSession(self._library, path, threads)

    def decoder(self, session: Session) -> OpenDecoder:
        assert isinstance(session, LlamaSession)
        return lambda context: session.decode


@attrs.define
class _Contents:
    """What was written. `types` and `unfused` go by the name of a compressed module."""

    types: dict[str, str] = attrs.field(factory=dict)
    unfused: dict[str, str] = attrs.field(factory=dict)
    notes: list[str] = attrs.field(factory=list)
    rounds_inputs: bool = False


def _write(model: Any, path: Path) -> _Contents:
    gguf = require("gguf", "gguf")
    logging.getLogger("gguf").setLevel(logging.WARNING)
    architecture = GgufArchitecture(model)
    contents = _Contents()
    writer = gguf.GGUFWriter(path, architecture.name, use_temp_file=True)
    writer.add_name(Path(model.config.name_or_path).name)
    contents.notes += architecture.describe(writer)
    Vocabulary.of(model).describe(writer, model.config.vocab_size)

    # The writer's own temporary file would be in the system's folder, which may be in memory.
    with tempfile.TemporaryFile(dir=path.parent) as writer.temp_file:
        sizes: Counter[str] = Counter()
        for name, stored in _stored_tensors(model, architecture, contents):
            writer.add_tensor(name, stored.data, raw_dtype=gguf.GGMLQuantizationType[stored.type])
            sizes[stored.type] += stored.data.nbytes
        main_type = sizes.most_common(1)[0][0]
        file_types = gguf.LlamaFileType
        writer.add_file_type(getattr(file_types, f"MOSTLY_{main_type}", file_types.ALL_F32))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return contents


def _stored_tensors(
    model: nn.Module, architecture: GgufArchitecture, contents: _Contents
) -> Iterator[tuple[str, blocks.Stored]]:
    """Yield each tensor once: llama.cpp ties a missing output layer to the embedding."""
    tiny_scales = 0
    widened: Counter[str] = Counter()
    for entry in track(state_by_tensor(model), "Writing tensors"):
        key = entry.keys[0]
        if entry.uses:
            weight = entry.uses[0].packed
            stored = _store_weight(key, weight)
            tiny_scales += stored.tiny_scales
            for use in entry.uses:
                contents.types[use.name] = stored.type
                contents.rounds_inputs |= use.input is not None
                if stored.type not in blocks.BLOCK_BYTES:
                    contents.unfused[use.name] = "GGUF stores pruned floats whole"
            if stored.type in blocks.BLOCK_BYTES and f"Q{weight.bits}" not in stored.type:
                widened[f"{weight.bits} bits are stored as {stored.type}"] += 1
        else:
            stored = blocks.store_floats(entry.matrix())

        order = architecture.row_order(key, entry.rows)
        if order is not None:
            by_row = stored.data.reshape(entry.rows, -1)[order.numpy()]
            stored = attrs.evolve(stored, data=by_row.reshape(stored.data.shape))
        yield architecture.tensor_name(key), stored
    for name, values in architecture.extra_tensors().items():
        yield name, blocks.store_floats(values)

    contents.notes += [
        f"{count} weight(s) of {how}, the smallest type that holds their grid."
        for how, count in widened.items()
    ]
    if tiny_scales:
        contents.notes.append(
            f"{tiny_scales} scale(s) are too small for float16, and moved by less than 3e-8. "
            "With quantize.grid, none does."
        )


def _store_weight(key: str, weight: PackedWeight) -> blocks.Stored:
    columns = weight.shape[1 - weight.axis]
    reason = blocks.unsupported_reason(weight, columns)
    if reason is not None:
        raise UserError(f'No type of GGUF holds "{key}", as {reason}.')
    return blocks.store(weight)


def _check(session: LlamaSession, model: nn.Module, example: Inputs, contents: _Contents) -> float:
    """Return the relative error of the file's logits, and raise if rounding can't explain it."""
    (actual,) = session(example)
    session.close()
    if platform.machine() == "x86_64" and "AVX2 = 1" not in session.features:
        contents.notes.append(_NO_AVX2)
    expected = main_output(run_model(model, example)).cpu()
    is_real = torch.ones(actual.shape[:2], dtype=torch.bool)
    if isinstance(example, Mapping) and "attention_mask" in example:
        is_real = example["attention_mask"].cpu().bool()
    window = getattr(model.config, "sliding_window", None)
    if window:  # The file's context ends there. Its score shows what longer texts lose.
        is_real = is_real & (torch.arange(is_real.shape[1]) < window)
    error = output_error([actual[is_real]], [expected[is_real]])
    if error > _MAX_ERROR and not contents.rounds_inputs:
        raise WrongOutputsError(
            f"In llama.cpp the file's logits differ from the model's by {error:.0%}, and rounding "
            f"explains at most {_MAX_ERROR:.0%}. Its config may ask for what llama.cpp does not do."
        )
    return error
