"""Count a search's bytes as a format with types of its own will store them."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
from torch import nn

from runner.compression.attached.shadow import latent
from runner.compression.recipe.config import ModuleOptimizationConfig
from runner.compression.recipe.plan import WeightPlan
from runner.compression.tensor.packed import PackedWeight, to_matrix
from runner.exporting.contract import Exporter
from runner.exporting.inexact import stand_in
from runner.pipeline.stages.backends import Backends
from runner.runs import artifacts
from runner.search.allocation import Option
from runner.search.estimates import codec_of, pruner_of
from runner.search.units import Unit


@attrs.frozen
class FormatSizes:
    """Sizes as `exporter` writes them."""

    exporter: Exporter
    _backends: Backends

    def of_file(self, model: nn.Module, scratch: Path) -> int:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            file = self._backends.write(model, self.exporter, Path(folder), self.exporter.file_name)
            return artifacts.size(file.folder, file.file, file.parts)

    def of_options(self, model: nn.Module, unit: Unit, options: Sequence[Option]) -> list[Option]:
        """Return the unit's options with the format's bytes, from the smallest up."""
        sized = [attrs.evolve(one, bytes=self._of_rule(model, unit, one.rule)) for one in options]
        return sorted(sized, key=lambda option: option.bytes)

    def _of_rule(self, model: nn.Module, unit: Unit, data: Mapping[str, object] | None) -> int:
        total = 0
        for sites in unit.weights:
            layer = sites[0].layer
            if data:
                rule = ModuleOptimizationConfig.from_dict(data)
                weight = stand_in(WeightPlan(sites, pruner_of(rule), codec_of(rule)))
            else:
                parameter = latent(model.get_submodule(sites[0].module), sites[0].parameter)
                values = to_matrix(parameter.detach(), layer.axis)
                weight = PackedWeight(shape=layer.shape, axis=layer.axis, bits=32, values=values)
            total += self.exporter.weight_bytes(layer, weight)
        return total
