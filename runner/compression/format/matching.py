"""Make a fresh model match a packed file, or say how the two differ."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.compression.attached.edits import apply_edits
from runner.compression.format.edits import read_edits
from runner.compression.format.manifest import Manifest
from runner.compression.tensor.layers import layers_of
from runner.errors import UserError

_MAX_LISTED_MISMATCHES = 8


def state_key(module: str, name: str) -> str:
    if not module:
        return name
    return f"{module}.{name}"


def untied_state(
    model: nn.Module, *, needs_values: bool = True
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the state dict with each tied tensor once, and a map of its other keys to that one."""
    state = model.state_dict(keep_vars=True)
    # A weight that a kernel holds is rebuilt for each key, so its parameter tells the tie.
    owners = state | dict(model.named_parameters(remove_duplicate=False))
    first_keys: dict[int, str] = {}
    untied = {}
    ties = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise UserError(f'"{key}" is not a tensor, and a packed file holds tensors only.')
        if is_lazy(tensor) or (tensor.is_meta and needs_values):
            raise UserError(f'"{key}" is lazy or on the meta device. Give it real values first.')
        first_key = first_keys.setdefault(id(owners[key]), key)
        if first_key == key:
            untied[key] = tensor
        else:
            ties[key] = first_key
    return untied, ties


def repeat_edits(path: Path, model: nn.Module, manifest: Manifest) -> None:
    """Make the edits that the saved model had. Raise at the first that does not fit."""
    try:
        edits = read_edits(manifest.edits)
    except UserError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"{path} can't be loaded: {cause}. Upgrade shrink-runner.") from error
    modules = dict(model.named_modules())
    for name, its_edits in edits.items():
        if name not in modules:
            _refuse_mismatches(path, [f'module "{name}" is not in the model'])
        try:
            apply_edits(modules[name], {"": its_edits})
        except UserError as error:
            _refuse_mismatches(path, [f'module "{name}": {error}'])


def check_fit(path: Path, model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]) -> None:
    """Raise, with a line for each way in which the file and the model differ."""
    in_tensors = _tensor_mismatches(model, manifest, tensors)
    _refuse_mismatches(path, [*in_tensors, *_module_mismatches(model, manifest)])


def _refuse_mismatches(path: Path, mismatches: list[str]) -> None:
    if not mismatches:
        return
    lines = mismatches[:_MAX_LISTED_MISMATCHES]
    if len(mismatches) > len(lines):
        lines.append(f"and {len(mismatches) - len(lines)} more")
    listed = "".join(f"\n  {line}" for line in lines)
    raise UserError(f"{path} does not fit this model. Build it as it was when saved.{listed}")


def _tensor_mismatches(
    model: nn.Module, manifest: Manifest, tensors: dict[str, Tensor]
) -> Iterator[str]:
    state, ties = untied_state(model, needs_values=False)
    for key in (*state, *ties):
        if key not in tensors and key not in manifest.ties:
            yield f'"{key}" is missing from the file'
    for key in (*tensors, *manifest.ties):
        if key not in state and key not in ties:
            yield f'"{key}" is not in the model'
            continue
        file_key = manifest.ties.get(key, key)
        model_key = ties.get(key, key)
        file_shape = list(tensors[file_key].shape)
        if file_key in manifest.weights:
            file_shape = list(manifest.weights[file_key].shape)
        model_shape = list(state[model_key].shape)
        if file_shape != model_shape:
            yield f'"{key}" has shape {file_shape} in the file and {model_shape} in the model'
        elif file_key != model_key:
            yield f'"{key}" is tied to another tensor in only one of the two'


def _module_mismatches(model: nn.Module, manifest: Manifest) -> Iterator[str]:
    modules = dict(model.named_modules())
    for name in manifest.modules:
        if name not in modules:
            yield f'module "{name}" is not in the model'
    for key, record in manifest.weights.items():
        name, _, parameter = key.rpartition(".")
        if name not in modules:
            continue
        layer = layers_of(modules[name]).get(parameter)
        if layer is None or layer.axis != record.axis or name not in manifest.modules:
            yield f'"{key}" belongs to another kind of layer in the model'
