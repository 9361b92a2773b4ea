"""Fill a fresh model from the content of a packed file. A refused file leaves it as it was."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.edits import undone_on_error
from runner.compression.attached.frozen import FrozenWeight
from runner.compression.attached.report import ModuleStatus, set_status, status_fields
from runner.compression.attached.shadow import latent
from runner.compression.attached.weights import WeightUse, hold, install
from runner.compression.format import manifest as container
from runner.compression.format import meta_device
from runner.compression.format.manifest import Manifest
from runner.compression.format.matching import check_fit, repeat_edits, state_key
from runner.compression.format.storage import WeightRecord, decode_weight
from runner.compression.format.streams import DamagedError
from runner.compression.runtime.convert import apply_current_mode, convert
from runner.compression.runtime.modes import current_mode
from runner.compression.tensor.layers import layers_of
from runner.compression.tensor.on_demand import OnDemand, loaded, spool_of
from runner.compression.tensor.packed import PackedWeight

# By the key under which a packed weight is stored.
_Uses = dict[str, list[WeightUse]]


@attrs.frozen(eq=False)
class _StoredWeight:
    """One weight, still as small as the file has it."""

    path: Path
    key: str
    record: WeightRecord
    data: bytes

    def decode(self) -> PackedWeight:
        try:
            return decode_weight(self.record, self.data)
        except DamagedError as error:
            raise container.damaged(self.path, f'"{self.key}": {error}') from error


def fill(path: Path, model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    """Fill the model, and put it in the mode of `change_mode`. This uses `tensors` up."""
    if meta_device.is_on_meta(model):
        with torch.device("cpu"), undone_on_error(model):
            _replace_tensors(path, model, manifest, tensors)
    elif spool_of(model):
        with undone_on_error(model):
            _leave_on_disk(path, model, manifest, tensors)
    else:
        _overwrite_tensors(path, model, manifest, tensors)


def _overwrite_tensors(
    path: Path, model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]
) -> None:
    # What is overwritten can't be brought back, so everything is checked and decoded first.
    with undone_on_error(model):
        repeat_edits(path, model, manifest)
        check_fit(path, model, manifest, tensors)
        packed = {key: _pop(path, key, manifest, tensors).decode() for key in manifest.weights}

    _restore_eval_modes(model, manifest)
    _load_floats(model, manifest, tensors)
    for key, uses in _uses_of_weights(model, manifest).items():
        _install(hold(packed.pop(key), uses), uses, manifest)
    _set_statuses(model, manifest)
    apply_current_mode(model)


def _leave_on_disk(
    path: Path, model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]
) -> None:
    """Fill a model whose weights are read as needed. Each is decoded once, into its spool."""
    repeat_edits(path, model, manifest)
    check_fit(path, model, manifest, tensors)
    _restore_eval_modes(model, manifest)
    for key, uses in _uses_of_weights(model, manifest).items():
        _install(hold(_pop(path, key, manifest, tensors).decode(), uses), uses, manifest)

    state = model.state_dict(keep_vars=True)
    for key, stored in tensors.items():
        own = state[key]
        if isinstance(own, OnDemand):
            tensors[key] = own.with_source(partial(loaded, stored))
        else:
            tensors[key] = loaded(stored).to(own)
    meta_device.replace_state(model, tensors)
    _set_statuses(model, manifest)


def _replace_tensors(
    path: Path, model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]
) -> None:
    # 1. Shape the model as the file has it. The buffers come first, as an edit may cut them.
    meta_device.compute_unsaved_buffers(model)
    repeat_edits(path, model, manifest)
    check_fit(path, model, manifest, tensors)
    _restore_eval_modes(model, manifest)
    uses_by_key = _uses_of_weights(model, manifest)

    # 2. Give it the file's floats, and an empty parameter for each packed weight.
    stored = {key: _pop(path, key, manifest, tensors) for key in manifest.weights}
    state = model.state_dict()
    for key in tensors:
        tensors[key] = tensors[key].to(state[key].dtype, copy=True)
    empty = {key: torch.empty(0, dtype=state[key].dtype) for key in stored}
    meta_device.replace_state(model, tensors | empty)
    meta_device.refuse_unfilled(path, model)
    _load_floats(model, manifest, tensors)  # for the model's own loading hooks

    # 3. `convert` decodes one weight at a time, into a kernel or, without one, into floats.
    for key, uses in uses_by_key.items():
        parameter = latent(uses[0].module, uses[0].parameter)
        _install(FrozenWeight(stored.pop(key).decode, parameter), uses, manifest)
    _set_statuses(model, manifest)
    convert(model, current_mode())


def _pop(path: Path, key: str, manifest: Manifest, tensors: dict[str, Tensor]) -> _StoredWeight:
    data = loaded(tensors.pop(key)).numpy().tobytes()
    return _StoredWeight(path, key, manifest.weights[key], data)


def _restore_eval_modes(model: nn.Module, manifest: Manifest) -> None:
    """Switch modules before they are filled. Afterwards, a LoRA layer would merge a second time."""
    for name, record in manifest.modules.items():
        if record.saved_in_eval:
            module = model.get_submodule(name)
            modes_below = {part: part.training for part in module.modules() if part is not module}
            module.train(False)
            for part, training in modes_below.items():
                part.training = training


def _load_floats(model: nn.Module, manifest: Manifest, floats: Mapping[str, Tensor]) -> None:
    state = model.state_dict()
    for key in state:
        stored_key = manifest.ties.get(key, key)
        if stored_key in floats:
            state[key] = floats[stored_key]
    model.load_state_dict(state)


def _uses_of_weights(model: nn.Module, manifest: Manifest) -> _Uses:
    uses: _Uses = {}
    for name in manifest.modules:
        module = model.get_submodule(name)
        for parameter in layers_of(module):
            key = state_key(name, parameter)
            stored_key = manifest.ties.get(key, key)
            if stored_key in manifest.weights:
                uses.setdefault(stored_key, []).append(WeightUse(name, module, parameter))
    return uses


def _install(frozen: FrozenWeight, uses: list[WeightUse], manifest: Manifest) -> None:
    for name, module, parameter in uses:
        install(module, parameter, frozen, manifest.modules[name].input)


def _set_statuses(model: nn.Module, manifest: Manifest) -> None:
    for name, record in manifest.modules.items():
        set_status(model.get_submodule(name), ModuleStatus(**status_fields(record)))
