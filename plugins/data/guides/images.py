"""The guide for images, and for arrays of pixels."""

from runner.plugin_api import GuideRequest, InputGuide

_OPEN = """\
from PIL import Image, ImageOps

sample = Image.new("RGB", ({width}, {height}))  # Yours: Image.open("photo.jpg")
image = ImageOps.exif_transpose(sample).convert("{mode}")
"""
_SCALE = """\
image = ImageOps.fit(image, ({width}, {height}), Image.Resampling.BILINEAR)
pixels = np.asarray(image).reshape({height}, {width}, {channels})
scaled = (pixels / 255 - {mean}) / {std}
inputs = {{{name!r}: scaled.transpose(2, 0, 1)[None].astype(np.float32, order="C")}}
"""
_PROCESS = """\
processor = AutoImageProcessor.from_pretrained("{folder}", backend="pil")
processed = processor(image, return_tensors="np")
inputs = {{{entries}}}
"""


def image_guide(request: GuideRequest) -> InputGuide | None:
    """Return None for arrays that reach the model as they are."""
    preprocessing = request.info.preprocessing
    if "processor" in preprocessing:
        return _processor_guide(request)
    if "pixels" not in preprocessing:
        return None

    scale = preprocessing["pixels"]
    formula = f"(pixel / 255 - mean) / std, with mean {scale['mean']} and std {scale['std']}"
    shape = request.info.input_shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        return InputGuide(summary=f"Each value is {formula}.")
    channels, height, width = shape
    colours = "grey" if channels == 1 else "RGB"
    summary = (
        f"An image is made {colours}, resized and cropped at its centre to {width} by {height} "
        f"pixels, and scaled as {formula}."
    )
    name = next(iter(request.example))
    scaling = _SCALE.format(name=name, channels=channels, height=height, width=width, **scale)
    return InputGuide(summary=summary, code=_opening(shape) + scaling, packages=("pillow",))


def _processor_guide(request: GuideRequest) -> InputGuide:
    assert request.files is not None
    folder = request.files.name
    summary = f"An image goes through the image processor in {folder}/."
    names = list(request.example)
    sources = dict(zip(names, ("pixel_values", "pixel_mask"), strict=False))
    if len(sources) < len(names):
        return InputGuide(summary=summary)
    entries = ", ".join(f"{name!r}: processed[{source!r}]" for name, source in sources.items())
    shape = request.example[names[0]].shape[-3:]  # Every exported file takes this one.
    code = "from transformers import AutoImageProcessor\n" + _opening(shape)
    code += _PROCESS.format(folder=folder, entries=entries)
    return InputGuide(summary=summary, code=code, packages=("pillow", "transformers"))


def _opening(shape: tuple[int, ...]) -> str:
    channels, height, width = shape
    return _OPEN.format(width=width, height=height, mode="L" if channels == 1 else "RGB")
