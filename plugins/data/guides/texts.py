"""The guides for single texts, pairs of texts and running text."""

from runner.plugin_api import GuideRequest, InputGuide

from ...models.hf.sentence_files import text_settings
from .named_inputs import from_encoded

_TOKENIZER = """\
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{folder}")
"""
_PADDING_TOKEN = """\
if tokenizer.pad_token is None:
    tokenizer.pad_token_id = json.loads(Path("{folder}/config.json").read_bytes())["pad_token_id"]
"""
_ENCODE = """\
sample = {sample}  # Yours
encoded = tokenizer(
    {texts}, truncation=True, max_length={length},{padding}
    return_attention_mask=True, return_tensors="np",
)
"""
_WINDOW = """\
sample = "Some text. " * {length}  # Yours
tokens = {tokens}
inputs = {{{name!r}: np.array([tokens[-{length}:]], np.int64)}}
"""


def text_guide(request: GuideRequest, *, pads_to_one_length: bool = False) -> InputGuide:
    assert request.files is not None
    folder = request.files.name
    (length,) = request.info.input_shape
    sample = '"Some text."'
    texts = ["sample"]
    subject = "A text"
    if "second_text" in request.info.preprocessing:
        sample = '("A first text.", "A second text.")'
        texts = ["sample[0]", "sample[1]"]
        subject = "A pair of texts"

    code = _TOKENIZER.format(folder=folder)
    padding = ""
    steps = f"goes through the tokenizer in {folder}/, and is cut to {length} tokens"
    if pads_to_one_length:
        code += _PADDING_TOKEN.format(folder=folder)
        padding = ' padding="max_length",'
        steps += " or padded to that length"
    elif text_settings(str(request.files)).get("do_lower_case"):
        texts = [f"{text}.lower()" for text in texts]
        steps = f"is put in lower case, {steps}"
    code += _ENCODE.format(sample=sample, texts=", ".join(texts), length=length, padding=padding)

    summary = f"{subject} {steps}."
    naming = from_encoded(request, ("input_ids", "attention_mask", "token_type_ids"))
    if naming is None:
        return InputGuide(summary=summary)
    return InputGuide(summary=summary, code=code + naming, packages=("transformers",))


def running_text_guide(request: GuideRequest) -> InputGuide:
    (length,) = request.info.input_shape
    name, *others = request.example
    if request.files is None:
        code = _WINDOW.format(length=length, name=name, tokens="list(sample.encode())")
        return InputGuide(
            summary=f"The tokens are a text's UTF-8 bytes, up to {length}.", code=code
        )

    folder = request.files.name
    summary = f"The tokenizer in {folder}/ makes up to {length} tokens, and adds no special ones."
    if others:
        return InputGuide(summary=summary)
    tokens = "tokenizer.encode(sample, add_special_tokens=False, verbose=False)"
    code = _TOKENIZER.format(folder=folder) + _WINDOW.format(
        length=length, name=name, tokens=tokens
    )
    return InputGuide(summary=summary, code=code, packages=("transformers",))
