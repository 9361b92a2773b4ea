"""Describe a Hugging Face tokenizer in llama.cpp's terms, with its chat template."""

import json
import re
from typing import Any

import attrs

from runner.plugin_api import UserError, require

from ...models.hub import load_tokenizer
from ...models.shards import source_of

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
# llama.cpp has each way to split a text built in, under a name. These are the steps of each.
_SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_CONTRACTIONS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_CONTRACTIONS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_BY_CASE + r"\p{N}" + _REST.replace(r"[\r\n]*", r"[\r\n/]*", 1), "bytes"): "tekken",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@attrs.frozen
class Vocabulary:
    """`definition` is the content of the tokenizer's tokenizer.json."""

    tokenizer: Any
    definition: dict[str, Any]

    @classmethod
    def of(cls, model: Any) -> "Vocabulary":
        """Load the tokenizer that lies with the model's files."""
        try:
            tokenizer = load_tokenizer(source_of(model))
        except UserError as error:
            raise UserError("it has no tokenizer; save one in the model's folder") from error
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return cls(tokenizer, json.loads(backend.to_str()) if backend else {"model": {}})

    def unsupported_reason(self, size: int) -> str | None:
        """Say why llama.cpp would not give this tokenizer's tokens, for a model of `size`."""
        if self.definition["model"].get("type") != "BPE":
            return f"its tokenizer, a {type(self.tokenizer).__name__}, is no byte-pair encoding"
        if len(self.tokenizer) > size:
            return f"its tokenizer has {len(self.tokenizer)} tokens, and its embedding only {size}"
        if not self._is_sentencepiece and self._splitter is None:
            known = ", ".join(_SPLITTERS.values())
            return f"its tokenizer splits text in another way than {known}"
        for step in _steps(self.definition.get("normalizer"), "normalizers"):
            marks_spaces = _SPACE in (step.get("prepend"), step.get("content"))
            if step["type"] != "NFC" and not (marks_spaces and self._is_sentencepiece):
                return f"its tokenizer first changes the text, by {step['type']}"
        return None

    def describe(self, writer: Any, size: int) -> None:
        tokenizer = self.tokenizer
        by_id = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
        writer.add_token_list(tokens)
        writer.add_token_types(self._types(by_id, size))
        merges = [tuple(pair) for pair in self.definition["model"]["merges"]]
        if self._is_sentencepiece:
            # llama.cpp joins the pair whose result scores highest, so an early merge scores high.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._splitter)
            writer.add_token_merges([" ".join(pair) for pair in merges])

        for role in ("bos", "eos", "unk", "pad"):
            number = getattr(tokenizer, f"{role}_token_id")
            if number is not None:
                getattr(writer, f"add_{role}_token_id")(number)
        encoded = tokenizer.encode("a")
        writer.add_add_bos_token(encoded[0] == tokenizer.bos_token_id)
        writer.add_add_eos_token(encoded[-1] == tokenizer.eos_token_id)
        template = tokenizer.chat_template
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)

    def _types(self, by_id: dict[int, str], size: int) -> list[int]:
        kinds = require("gguf", "gguf").TokenType
        added = self.tokenizer.added_tokens_decoder
        is_sentencepiece = self._is_sentencepiece

        def type_of(number: int) -> Any:
            if number not in by_id:
                return kinds.UNUSED
            if is_sentencepiece and number == self.tokenizer.unk_token_id:
                return kinds.UNKNOWN
            if is_sentencepiece and _BYTE.fullmatch(by_id[number]):
                return kinds.BYTE
            if number in added:
                return kinds.CONTROL if added[number].special else kinds.USER_DEFINED
            return kinds.NORMAL

        return [int(type_of(number)) for number in range(size)]

    @property
    def _is_sentencepiece(self) -> bool:
        steps = _steps(self.definition.get("pre_tokenizer"), "pretokenizers")
        only_marks_spaces = all(step["type"] == "Metaspace" for step in steps)
        return bool(self.definition["model"].get("byte_fallback")) and only_marks_spaces

    @property
    def _splitter(self) -> str | None:
        steps = _steps(self.definition.get("pre_tokenizer"), "pretokenizers")
        return _SPLITTERS.get(tuple(map(_step_name, steps)))


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """List a part of a tokenizer, which is absent, one step, or a sequence under `key`."""
    if part is None:
        return []
    return list(part.get(key, [part]))


def _step_name(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    return str(step.get("pattern", {}).get("Regex"))
