"""The last step of a guide whose tokenizer or feature extractor names the inputs itself."""

from collections.abc import Collection

from runner.plugin_api import GuideRequest

_DECODER = ("decoder_input_ids", "decoder_attention_mask")
_FIRST_DECODER_STEP = """\
# The decoder's tokens so far. To generate, append the last answer and run the file again.
inputs["decoder_input_ids"] = np.array([[{start}]])
inputs["decoder_attention_mask"] = np.ones_like(inputs["decoder_input_ids"])
"""


def from_encoded(request: GuideRequest, encoded_names: Collection[str]) -> str | None:
    """Write the code that makes `inputs` of `encoded`. None if the model names them otherwise."""
    names = [name for name in request.example if name not in _DECODER]
    if not set(names) <= set(encoded_names):
        return None
    code = f"inputs = {{name: encoded[name] for name in {names}}}\n"
    if "decoder_input_ids" in request.example:
        start = int(request.example["decoder_input_ids"][0, 0])
        code += _FIRST_DECODER_STEP.format(start=start)
    return code
