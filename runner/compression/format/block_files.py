"""Keep each finished block in a packed file of its own, until the whole model is saved."""

import logging
from collections.abc import Sequence
from pathlib import Path

import attrs
from torch import Tensor

from runner.compression.attached.report import ModuleStatus, set_status, status_fields
from runner.compression.attached.shadow import latent, stacks_of, transform_of
from runner.compression.attached.weights import hold, install
from runner.compression.block_chains import Block
from runner.compression.format import manifest as container
from runner.compression.format.manifest import Manifest, ModuleRecord
from runner.compression.format.storage import as_tensor, decode_weight, encode_weight
from runner.compression.tensor.on_demand import loaded
from runner.errors import UserError

log = logging.getLogger(__name__)


@attrs.frozen
class BlockFiles:
    """A `BlockStore`. Files with another `key` are of another model, recipe or data."""

    folder: Path
    key: str

    def finished(self, chain: Sequence[Block]) -> tuple[int, list[Sequence[Tensor]]]:
        if not self._outputs_path(chain).exists():
            return 0, []
        try:
            manifest, tensors = self._read(self._outputs_path(chain))
            count = manifest.metadata["blocks"]
            for block in chain[:count]:
                self._read(self._block_path(block))
        except UserError as error:
            log.warning("The saved blocks are made again: %s", error)
            return 0, []
        device = next(chain[0].module.parameters()).device
        outputs: list[Sequence[Tensor]] = [
            [tensors[f"{batch}.{index}"].to(device) for index in range(size)]
            for batch, size in enumerate(manifest.metadata["outputs"])
        ]
        return count, outputs

    def restore(self, block: Block) -> None:
        manifest, tensors = self._read(self._block_path(block))
        for number, weight in enumerate(block.weights):
            key = f"{number}.weight"
            packed = decode_weight(manifest.weights[key], loaded(tensors[key]).numpy().tobytes())
            frozen = hold(packed, weight.sites)
            for name, module, parameter in weight.sites:
                record = manifest.modules[name]
                install(module, parameter, frozen, record.input)
                set_status(module, ModuleStatus(**status_fields(record)))

    def keep(self, chain: Sequence[Block], position: int, outputs: list[Sequence[Tensor]]) -> None:
        self._write_block(chain[position])
        # The outputs come last, as they say which blocks count.
        tensors = {
            f"{batch}.{index}": tensor
            for batch, own in enumerate(outputs)
            for index, tensor in enumerate(own)
        }
        metadata = {"key": self.key, "blocks": position + 1, "outputs": list(map(len, outputs))}
        container.write(self._outputs_path(chain), Manifest(metadata=metadata), tensors)

    def _write_block(self, block: Block) -> None:
        manifest = Manifest(metadata={"key": self.key})
        tensors = {}
        for number, weight in enumerate(block.weights):
            _, module, parameter = weight.sites[0]
            packed = stacks_of(module)[parameter].packed(latent(module, parameter))
            key = f"{number}.weight"
            manifest.weights[key], data = encode_weight(packed)
            tensors[key] = as_tensor(data)
            for name, module, _ in weight.sites:
                transform = transform_of(module)
                packed_input = transform.packed() if transform else None
                manifest.modules[name] = ModuleRecord.of(module, input=packed_input)
        container.write(self._block_path(block), manifest, tensors)

    def _read(self, path: Path) -> tuple[Manifest, dict[str, Tensor]]:
        manifest, tensors = container.read(path, on_demand=True)
        if manifest.metadata.get("key") != self.key:
            raise UserError(f"{path} is of another model, recipe or calibration.")
        return manifest, tensors

    def _block_path(self, block: Block) -> Path:
        return self.folder / f"{block.name}.safetensors"

    def _outputs_path(self, chain: Sequence[Block]) -> Path:
        return self.folder / f"{chain[0].name}.outputs.safetensors"
