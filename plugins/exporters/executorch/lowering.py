"""Hand a traced program to XNNPACK, and serialize it."""

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.quant_utils import is_dequant
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import fx
from torch.export import ExportedProgram

from .batches import ProgramLayout
from .layers import operand
from .runtime import LAYOUT_METHOD


class _AlsoWeightOnly(LinearConfig):  # type: ignore[misc]
    """XNNPACK multiplies float inputs with integer weights, which the partitioner overlooks."""

    def get_deps(self, node: fx.Node, ep: ExportedProgram) -> tuple[bool, list[fx.Node]]:
        if is_dequant(operand(node, 1)) and not is_dequant(operand(node, 0)):
            is_valid, nodes = self._get_weight_deps(node, ep, ConfigPrecisionType.STATIC_QUANT)
        else:
            is_valid, nodes = super().get_deps(node, ep)
        return is_valid, nodes


def serialize(program: ExportedProgram, layout: ProgramLayout) -> bytes:
    """Return the content of a `.pte` file. What XNNPACK can't take runs on portable kernels."""
    configs = [_AlsoWeightOnly if c is LinearConfig else c for c in ALL_PARTITIONER_CONFIGS]
    lowered = to_edge_transform_and_lower(
        program,
        partitioner=[XnnpackPartitioner(configs=configs)],
        constant_methods={LAYOUT_METHOD: layout.to_json()},
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    return bytes(lowered.to_executorch().buffer)
