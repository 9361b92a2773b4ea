"""Have compressed-tensors itself decode what was written."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from torch import nn

from runner.plugin_api import WrongOutputsError, output_error

from .packing import Scheme

# A 16-bit model holds its decoded weights rounded.
_MAX_ERROR = 0.01


def check_schemes(file: Path, modules: Mapping[Scheme, list[str]], model: nn.Module) -> float:
    """Hold the first weight of each scheme against the model's. Return the largest error."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    errors = [0.0]
    with safe_open(file, "pt", backend="pread") as stored:
        for scheme, (name, *_) in modules.items():
            keys = [key for key in stored.keys() if key.startswith(f"{name}.weight")]  # noqa: SIM118
            state = {key.removeprefix(f"{name}."): stored.get_tensor(key) for key in keys}
            state["weight_scale"] = state["weight_scale"].float()
            config = scheme.as_config([name])
            library = BaseCompressor.get_value_from_registry(config["format"])
            decoded = library.decompress(state, QuantizationScheme(**config))["weight"]
            expected = model.get_submodule(name).weight.detach().cpu()  # type: ignore[operator]
            errors.append(output_error([decoded], [expected]))
            if errors[-1] > _MAX_ERROR:
                raise WrongOutputsError(
                    f'compressed-tensors reads "{name}" with an error of {errors[-1]:.0%}. '
                    "Upgrade it to 0.21 or later."
                )
    return max(errors)
