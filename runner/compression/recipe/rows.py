"""Make the rows of a plan, and predict the size of its packed file."""

from collections.abc import Iterator

from torch import nn

from runner.compression.attached.report import ModuleReport, ModuleStatus, own_tensors
from runner.compression.attached.resizing import Resize, resize_of
from runner.compression.attached.shadow import latent
from runner.compression.recipe.targets import ModulePlan, WeightPlan, weight_methods
from runner.compression.recipe.widths import slimmer_of
from runner.compression.tensor.layers import layers_of

# Roughly what the safetensors header and the manifest spend on each.
_BYTES_PER_TENSOR = 75
_BYTES_PER_MODULE = 60
_BYTES_PER_WEIGHT = 110
_BYTES_PER_FILE = 120
_BYTES_PER_SHRINKAGE = 55


def module_reports(entries: list[ModulePlan], targets: list[WeightPlan]) -> Iterator[ModuleReport]:
    """Yield a row for each module. A tied tensor's bytes count in its first module."""
    by_site = {(site.module, site.parameter): target for target in targets for site in target.sites}
    counted: set[int] = set()
    for entry in entries:
        size = 0
        module_target = None
        for name, tensor in own_tensors(entry.module).items():
            target = by_site.get((entry.name, name))
            if target:
                module_target = target
            if id(tensor) in counted:
                continue
            counted.add(id(tensor))
            if target:
                size += target.predicted_bytes(tensor.element_size())
            else:
                size += tensor.nbytes
        yield _module_report(entry, module_target, size)


def _module_report(entry: ModulePlan, target: WeightPlan | None, size: int) -> ModuleReport:
    parameters = entry.module._parameters
    first_name = next(name for name in parameters if parameters[name] is not None)
    bits = 8 * latent(entry.module, first_name).element_size()
    sparsity = 0.0
    methods = []
    skipped = entry.skipped
    note = "; ".join(dict.fromkeys(entry.notes)) or None
    widths = _widths(entry.module)
    slimmer = slimmer_of(entry.match.config)
    if widths:
        methods = [slimmer[0] if slimmer else Resize.name]
        skipped = None
    elif slimmer and not target and not skipped:
        skipped = note or "its rule keeps all its outputs"
        note = None
    if target:
        methods += weight_methods(entry.match.config)
        skipped = None
        if target.codec:
            bits = target.codec.bits
        if target.pruner:
            sparsity = target.pruner.sparsity
    status = ModuleStatus(
        rule=entry.match.label, methods=methods, skipped=skipped, note=note, widths=widths
    )
    type_name = type(entry.module).__name__
    return status.report(entry.name, type_name, bits=bits, sparsity=sparsity, size=size)


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Return a layer's output channels before and after, if it lost inputs or outputs."""
    resize = resize_of(module)
    layer = layers_of(module).get("weight")
    if resize is None or layer is None or "weight" not in resize.tensors:
        return None
    change = resize.tensors["weight"]
    return change.before[layer.axis], change.after[layer.axis]


def file_bytes(
    model: nn.Module, reports: tuple[ModuleReport, ...], targets: list[WeightPlan]
) -> int:
    """Add up the listed modules, the buffers of all others, and the file's own records."""
    listed = {report.name for report in reports}
    total = sum(report.bytes for report in reports)
    for name, module in model.named_modules():
        resize = resize_of(module)
        if resize:
            total += _BYTES_PER_SHRINKAGE * (1 + len(resize.tensors) + len(resize.attributes))
        for tensor in own_tensors(module).values():
            total += _BYTES_PER_TENSOR
            if name not in listed:
                total += tensor.nbytes
    total += _BYTES_PER_MODULE * len(reports)
    total += _BYTES_PER_WEIGHT * len(targets)
    return total + _BYTES_PER_FILE
