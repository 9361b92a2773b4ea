"""Running text, cut into windows of tokens, for a model that predicts the next one."""

import re
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from runner.plugin_api import (
    Count,
    DataInfo,
    DataSource,
    GuideRequest,
    InputGuide,
    NewInputs,
    Positive,
    Splits,
    UserError,
    read_text,
    track,
)

from ..models.hf.architecture import refuse_other_modality
from ..models.hub import from_pretrained, load_tokenizer
from .arrays import Arrays, unlabelled
from .guides.texts import running_text_guide
from .locations import existing, split_files

_HELD_OUT = 10  # one token in this many, for validation and for testing each
# Tokenizing takes some hundred bytes a token, so long texts go in pieces. A cut before a space that
# stands between two words falls between tokens.
_PIECE = re.compile(r".{1,100000}(?:\Z|(?<=\S)(?= \S))|.{1,100000}", re.DOTALL)


@attrs.frozen(kw_only=True)
class Text(DataSource):
    path: str | None = None
    encoding: str | None = None
    length: Positive = 128
    pretrained: str | None = None
    batch_size: Positive = 4
    num_workers: Count = 0

    def load(self) -> Splits:
        files = split_files(self.path, ".txt")
        if self.pretrained:
            refuse_other_modality(self.pretrained, "text", self.path)
        vocabulary_size = self._vocabulary_size()
        encode = _encoder(self.pretrained)
        parts = {
            split: encode(read_text(file, encoding=self.encoding)) for split, file in files.items()
        }
        if "test" not in parts and "val" in parts:
            parts["test"] = parts.pop("val")
            files["test"] = files["val"]
        held = max(len(parts["train"]) // _HELD_OUT, self.length + 1)
        sizes = {split: len(tokens) for split, tokens in parts.items()}
        for split in ("test", "val"):
            if split not in parts:
                parts[split] = parts["train"][-held:]
                parts["train"] = parts["train"][:-held]
        for split, count in sizes.items():
            if len(parts[split]) <= self.length:
                raise UserError(
                    f"{files[split]}: has {count} tokens, too few for a window of data.length="
                    f"{self.length} in each split. Give more text, or lower data.length."
                )
        train, val, test = (self._windows(parts[split]) for split in ("train", "val", "test"))
        info = DataInfo(
            kind="language_model",
            input_shape=(self.length,),
            num_outputs=vocabulary_size,
            preprocessing={"tokenizer": self.pretrained},
        )
        return Splits(train=train, val=val, test=test, info=info)

    def input_guide(self, request: GuideRequest) -> InputGuide:
        return running_text_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        existing(path, "a text file", "predict.input")
        text = read_text(path, encoding=self.encoding)
        tokens = _encoder(info.preprocessing["tokenizer"])(text)
        if not len(tokens):
            raise UserError(f"predict.input={path}: is empty. Give a file with text.")
        # The last window ends with the text and overlaps the one before, so it needs no padding.
        length = min(info.input_shape[0], len(tokens))
        starts = [*range(0, len(tokens) - length, length), len(tokens) - length]
        names = [f"tokens {start + 1}-{start + length}" for start in starts]
        return unlabelled(tokens.unfold(0, length, 1)[starts], names)

    def _vocabulary_size(self) -> int:
        """Return the number of tokens, having checked that the model takes `length` of them."""
        if not self.pretrained:
            return 256
        config = from_pretrained("AutoConfig", self.pretrained, "data.pretrained").get_text_config()
        longest = getattr(config, "max_position_embeddings", None)
        if longest and self.length > longest:
            raise UserError(
                f"data.length={self.length}: {self.pretrained} takes at most {longest} tokens. "
                "Lower it."
            )
        return int(config.vocab_size)

    def _windows(self, tokens: Tensor) -> Arrays:
        windows = tokens.unfold(0, self.length + 1, self.length)
        return Arrays(windows[:, :-1], windows[:, 1:])


def _encoder(pretrained: str | None) -> Callable[[str], Tensor]:
    """Return a function from text to the model's tokens or, without a model, to UTF-8 bytes."""
    if not pretrained:
        return _utf8_bytes
    tokenizer = load_tokenizer(pretrained)

    def encode(text: str) -> Tensor:
        tokens = []
        for piece in track(_PIECE.findall(text) or [""], "Tokenizing"):
            ids = tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            tokens.append(torch.tensor(ids, dtype=torch.int64))
        return torch.cat(tokens)

    return encode


def _utf8_bytes(text: str) -> Tensor:
    values = np.frombuffer(text.encode(), np.uint8)
    return torch.from_numpy(values.astype(np.int64))
