"""Check the arguments that the built-in models share."""

from collections.abc import Sequence

from runner.plugin_api import Positive, UserError, structure


def positive_int(value: int, key: str) -> int:
    """Return the value of `model.<key>`, or raise a UserError that names the key."""
    return structure(value, Positive, f"model.{key}")


def output_count(num_outputs: int) -> int:
    """Return `model.num_outputs`, which is 0 if it comes from data without labels."""
    if num_outputs == 0:
        raise UserError(
            "model.num_outputs: is 0, as for data without labels. To train, give labels: "
            "data.target=COLUMN, a folder for each class, or y arrays. To compress weights=FILE, "
            "set model.num_outputs and trainer.max_epochs=0."
        )
    return positive_int(num_outputs, "num_outputs")


def positive_ints(values: Sequence[int], key: str) -> tuple[int, ...]:
    """Return the list `model.<key>` as a tuple, or raise a UserError that names the key."""
    # An OmegaConf list is a Sequence but not a list.
    if isinstance(values, Sequence) and not isinstance(values, str):
        values = list(values)
    return structure(values, tuple[Positive, ...], f"model.{key}")


def image_shape(input_shape: Sequence[int], model: str) -> tuple[int, int, int]:
    """Return channels, height and width. A sample of two axes is a grey image."""
    shape = positive_ints(input_shape, "input_shape")
    if len(shape) not in (2, 3):
        raise UserError(
            f"model={model} takes images of shape [channels, height, width], but a sample of this "
            f"data has shape {list(shape)}. Use model=mlp for tables, or a model of your own."
        )
    channels, height, width = (1, *shape)[-3:]
    looks_channels_last = width <= 4 < min(channels, height)
    if looks_channels_last:
        raise UserError(
            f"model={model} takes images of shape [channels, height, width], but a sample of this "
            f"data has shape {list(shape)}, with the channels last. "
            "Save the arrays as x.transpose(0, 3, 1, 2)."
        )
    return channels, height, width
