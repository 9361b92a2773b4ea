"""What is said about each module, in a plan, a packed file and a result."""

import attrs
from torch import Tensor, nn

_VERDICT = "_compression_verdict"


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


@attrs.frozen(kw_only=True)
class ModuleStatus:
    """The part of a report that the weights can't tell. It stays with the module."""

    rule: str | None = None
    methods: list[str] = attrs.field(factory=list)
    skipped: str | None = None
    note: str | None = None

    def report(
        self, name: str, kind: str, *, bits: int, sparsity: float, size: int
    ) -> ModuleReport:
        said = {field: getattr(self, field) for field in attrs.fields_dict(ModuleStatus)}
        return ModuleReport(name=name, type=kind, bits=bits, sparsity=sparsity, bytes=size, **said)


def status_of(module: nn.Module) -> ModuleStatus:
    verdict: ModuleStatus = vars(module).get(_VERDICT) or ModuleStatus(skipped="no rule covers it")
    return verdict


def set_status(module: nn.Module, verdict: ModuleStatus | None) -> None:
    vars(module).pop(_VERDICT, None)
    if verdict is not None:
        vars(module)[_VERDICT] = verdict


def add_note(module: nn.Module, note: str) -> None:
    verdict = status_of(module)
    if note not in (verdict.note or ""):
        set_status(
            module, attrs.evolve(verdict, note="; ".join(filter(None, (verdict.note, note))))
        )


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and lasting buffers of this module alone."""
    return {
        name: tensor
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
