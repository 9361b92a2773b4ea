"""Find every place that uses each parameter, so that tied weights are handled as one."""

from collections import defaultdict
from collections.abc import Iterable

import attrs
from torch import nn

from runner.compression.tensor.layers import Layer, layers_of


@attrs.frozen
class Site:
    """A place where a module uses a parameter as a weight that can be compressed."""

    module: str
    parameter: str
    layer: Layer


@attrs.frozen
class ParameterUses:
    """The uses of one parameter. There are several if it is tied.

    Attributes:
        modules: the name of the module, for each use.
        sites: those of the uses that can be compressed.
    """

    modules: tuple[str, ...]
    sites: tuple[Site, ...]

    @property
    def compressible(self) -> bool:
        """Whether every use can be compressed, and all agree on the axis of the outputs."""
        axes = {site.layer.axis for site in self.sites}
        return len(self.sites) == len(self.modules) and len(axes) == 1


def parameter_uses(
    model: nn.Module, modules: Iterable[tuple[str, nn.Module]]
) -> list[ParameterUses]:
    """Group the parameters of these named `modules` of `model`, in the order of their first use."""
    users: dict[int, list[str]] = defaultdict(list)
    sites: dict[int, list[Site]] = defaultdict(list)
    for module_name, module in modules:
        parent = model.get_submodule(module_name.rpartition(".")[0])
        layers = layers_of(module, parent)
        for name, parameter in module._parameters.items():
            if parameter is None:
                continue
            users[id(parameter)].append(module_name)
            if name in layers:
                sites[id(parameter)].append(Site(module_name, name, layers[name]))
    return [ParameterUses(tuple(names), tuple(sites[key])) for key, names in users.items()]
