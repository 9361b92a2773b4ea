"""What is said about each module, in a plan, a packed file and a result."""

from typing import Any

import attrs
from torch import Tensor, nn

# Pickled models hold the status under this name.
_STATUS_ATTRIBUTE = "_compression_verdict"


@attrs.frozen(kw_only=True)
class ModuleReport:
    """One module's row.

    Attributes:
        rule: `global`, `type:CLASS` or `name:PATTERN`; None if no rule covers the module.
        bits: per weight that is kept.
        sparsity: the fraction of weights that is pruned.
        bytes: of the module's own tensors. A tied weight counts at its first module.
        skipped: why the module stays float.
        note: where a compressed module did not get all that its rule asks for.
        choice: the form that tuning chose for the module.
        widths: its output channels before and after, if slimming changed its weight.
    """

    name: str
    type: str
    rule: str | None
    methods: list[str]
    bits: int
    sparsity: float
    bytes: int
    kernel: str | None = None
    skipped: str | None = None
    note: str | None = None
    choice: str | None = None
    widths: tuple[int, ...] | None = None


@attrs.frozen(kw_only=True)
class ModuleStatus:
    """The part of a report that the weights can't tell. It stays with the module."""

    rule: str | None = None
    methods: list[str] = attrs.field(factory=list)
    skipped: str | None = None
    note: str | None = None
    choice: str | None = None
    widths: tuple[int, ...] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Models pickled by the first release come without these two.
        for name, value in ({"choice": None, "widths": None} | state).items():
            object.__setattr__(self, name, value)

    def report(
        self, name: str, kind: str, *, bits: int, sparsity: float, size: int
    ) -> ModuleReport:
        """Make the module's row from this status and its figures. `size` is in bytes."""
        status = status_fields(self)
        return ModuleReport(
            name=name, type=kind, bits=bits, sparsity=sparsity, bytes=size, **status
        )


def status_fields(status: ModuleStatus) -> dict[str, Any]:
    """Return the fields that `ModuleStatus` declares, without those of a subclass."""
    return {field: getattr(status, field) for field in attrs.fields_dict(ModuleStatus)}


def status_of(module: nn.Module) -> ModuleStatus:
    """Return the module's status. One that was never given a status counts as skipped."""
    status: ModuleStatus | None = vars(module).get(_STATUS_ATTRIBUTE)
    if status is None:
        return ModuleStatus(skipped="no rule covers it")
    return status


def set_status(module: nn.Module, status: ModuleStatus | None) -> None:
    """Store `status` on the module. None removes it."""
    vars(module).pop(_STATUS_ATTRIBUTE, None)
    if status is not None:
        vars(module)[_STATUS_ATTRIBUTE] = status


def add_note(module: nn.Module, note: str) -> None:
    """Append `note` to the module's status, unless it is there already."""
    status = status_of(module)
    earlier = status.note or ""
    if note in earlier:
        return
    if earlier:
        note = f"{earlier}; {note}"
    set_status(module, attrs.evolve(status, note=note))


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters and persistent buffers, without its children's."""
    return {
        name: tensor
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
