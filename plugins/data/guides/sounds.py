"""The guide for sound clips."""

from runner.plugin_api import GuideRequest, InputGuide

from .named_inputs import from_encoded

_RESAMPLE = """\
from scipy.signal import resample_poly

sample = (np.zeros({count}), {rate})  # Yours: soundfile.read("clip.wav")
wave, rate = sample
wave = wave.reshape(len(wave), -1).mean(axis=1)
wave = resample_poly(wave, {rate}, rate).astype(np.float32)
"""
_EXTRACT = """\
extractor = AutoFeatureExtractor.from_pretrained("{folder}")
encoded = extractor([wave], sampling_rate={rate}, return_tensors="np")
"""


def sound_guide(request: GuideRequest) -> InputGuide:
    rate = request.info.preprocessing["sample_rate"]
    shape = request.info.input_shape
    count = shape[0] if len(shape) == 1 else rate
    summary = f"A clip becomes the mean of its channels, from -1 to 1, at {rate} Hz."
    code = _RESAMPLE.format(count=count, rate=rate)
    if request.files is None:
        code += f"inputs = {{{next(iter(request.example))!r}: wave[None]}}\n"
        return InputGuide(summary=summary, code=code, packages=("scipy", "soundfile"))

    folder = request.files.name
    summary += f" It then goes through the feature extractor in {folder}/."
    naming = from_encoded(request, ("input_features", "input_values", "attention_mask"))
    if naming is None:
        return InputGuide(summary=summary)
    code = f"from transformers import AutoFeatureExtractor\n{code}"
    code += _EXTRACT.format(folder=folder, rate=rate) + naming
    if "attention_mask" in request.example:
        mask_type = str(request.example["attention_mask"].dtype).removeprefix("torch.")
        code += f'inputs["attention_mask"] = inputs["attention_mask"].astype("{mask_type}")\n'
    return InputGuide(summary=summary, code=code, packages=("scipy", "soundfile", "transformers"))
