"""Load a detector whose backbone is one of timm's ResNets into the same network of transformers.

timm needs a torchvision that was built for the very build of torch, and pip can't ensure that.
"""

import copy
from typing import Any

from runner.plugin_api import require

_WIDE = [256, 512, 1024, 2048]
_NARROW = [64, 128, 256, 512]
_RESNETS = {
    "resnet18": {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": _NARROW},
    "resnet34": {"layer_type": "basic", "depths": [3, 4, 6, 3], "hidden_sizes": _NARROW},
    "resnet50": {"layer_type": "bottleneck", "depths": [3, 4, 6, 3], "hidden_sizes": _WIDE},
    "resnet101": {"layer_type": "bottleneck", "depths": [3, 4, 23, 3], "hidden_sizes": _WIDE},
}


def without_timm(config: Any) -> dict[str, Any]:
    """Return the options of `from_pretrained` that replace the backbone; none if it must stay."""
    backbone = getattr(config, "backbone_config", None)
    if backbone is None or backbone.model_type != "timm_backbone":
        return {}
    is_dilated = getattr(backbone, "output_stride", None) not in (None, 32)
    if backbone.backbone not in _RESNETS or is_dilated:
        return {}

    replaced = copy.deepcopy(config)
    replaced.backbone_config = require("transformers", "hf").ResNetConfig(
        num_channels=backbone.num_channels,
        out_indices=list(backbone.out_indices),
        **_RESNETS[backbone.backbone],
    )
    return {"config": replaced, "key_mapping": _renamed_keys()}


def _renamed_keys() -> dict[str, str]:
    """Map patterns of timm's keys, which count from 1, to those of transformers."""
    names = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
    }
    parts = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for index in range(3):
        parts[f"conv{index + 1}"] = f"layer.{index}.convolution"
        parts[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(4):
        for old, new in parts.items():
            pattern = rf"model\.layer{stage + 1}\.(\d+)\.{old}\."
            names[pattern] = rf"model.encoder.stages.{stage}.layers.\1.{new}."
    return names
