"""Checks of the arguments that the built-in models share."""

from collections.abc import Sequence

from runner.plugin_api import Positive, UserError, structure


def size(value: int, key: str) -> int:
    return structure(value, Positive, f"model.{key}")


def sizes(values: Sequence[int], key: str) -> tuple[int, ...]:
    # An OmegaConf list is a Sequence but not a list.
    listed = isinstance(values, Sequence) and not isinstance(values, str)
    return structure(list(values) if listed else values, tuple[Positive, ...], f"model.{key}")


def image_shape(input_shape: Sequence[int], model: str) -> tuple[int, int, int]:
    """Channels, height and width. A sample of two axes is a grey image."""
    shape = sizes(input_shape, "input_shape")
    if len(shape) not in (2, 3):
        raise UserError(
            f"model={model} takes images of shape [channels, height, width], but a sample of this "
            f"data has shape {list(shape)}. Use model=mlp for tables, or a model of your own."
        )
    channels, height, width = (1, *shape)[-3:]
    if width <= 4 < min(channels, height):
        raise UserError(
            f"model={model} takes images of shape [channels, height, width], but a sample of this "
            f"data has shape {list(shape)}, with the channels last. "
            "Save the arrays as x.transpose(0, 3, 1, 2)."
        )
    return channels, height, width
