"""Turn texts, or pairs of texts, into a Hugging Face model's inputs."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from runner.plugin_api import UserError, track

from ..models.hf.sentence_files import text_settings
from ..models.hub import from_pretrained, load_tokenizer
from .arrays import first_sample

log = logging.getLogger(__name__)
_LONGEST_DEFAULT = 512
_TEXTS_AT_ONCE = 1024


@attrs.frozen(eq=False, slots=False)
class TokenizedTexts(Dataset[Any]):
    """Some `rows` of tokenized texts. A batch is padded to its longest text.

    Attributes:
        values: for each of the model's inputs but the mask, all texts' values end to end.
        starts: where each text begins in `values`, and at last where they end.
        padding: the value that pads each input.
        length: the number of tokens that texts were cut to.
    """

    values: dict[str, Tensor]
    starts: Tensor
    targets: Tensor
    rows: Tensor
    padding: dict[str, int]
    padding_side: str
    length: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[dict[str, Tensor], Tensor]:
        return first_sample(self.fetch(torch.tensor([index])))

    def fetch(self, indices: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return a whole batch of inputs, each [batch, tokens], and targets."""
        rows = self.rows[indices]
        spans = list(map(slice, self.starts[rows].tolist(), self.starts[rows + 1].tolist()))
        texts = {name: [values[span] for span in spans] for name, values in self.values.items()}
        masks = [torch.ones_like(ids) for ids in texts["input_ids"]]
        # In the order of `forward`'s arguments, which becomes that of an export's inputs.
        texts = {"input_ids": texts.pop("input_ids"), "attention_mask": masks, **texts}
        inputs = {
            name: pad_sequence(parts, True, self.padding.get(name, 0), self.padding_side).long()
            for name, parts in texts.items()
        }
        return inputs, self.targets[rows]

    def lengths_for_batching(self) -> Tensor:
        return self.starts.diff()[self.rows]

    def take(self, indices: NDArray[np.int64]) -> "TokenizedTexts":
        return attrs.evolve(self, rows=self.rows[indices])


def is_missing_text(cell: str) -> bool:
    """Only an empty cell has no text: "null" may be all that a review says."""
    return not cell


def tokenize(
    columns: Sequence[list[str]],
    pretrained: str,
    length: int | None,
    targets: Tensor | None = None,
) -> TokenizedTexts:
    """Tokenize one column of texts, or two as pairs. Without `targets`, zeros stand in for them."""
    tokenizer = load_tokenizer(pretrained)
    config = from_pretrained("AutoConfig", pretrained, "data.pretrained")
    is_pair = len(columns) == 2
    most = _most_tokens(tokenizer, config, pretrained, length, is_pair)
    embedder = text_settings(pretrained)
    if not length:
        length = min(most, embedder.get("max_seq_length") or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
    if embedder.get("do_lower_case"):
        columns = [[text.lower() for text in column] for column in columns]

    # Only a pair needs to say which of its texts each token is from.
    names = ["input_ids"]
    if is_pair and "token_type_ids" in tokenizer.model_input_names:
        names.append("token_type_ids")
    parts: dict[str, list[Tensor]] = {name: [] for name in names}
    counts: list[int] = []
    cut = 0
    for start in track(range(0, len(columns[0]), _TEXTS_AT_ONCE), "Tokenizing"):
        chunk = [column[start : start + _TEXTS_AT_ONCE] for column in columns]
        encoded = tokenizer(*chunk, verbose=False)
        too_long = sum(len(ids) > length for ids in encoded["input_ids"])
        if too_long:
            encoded = tokenizer(*chunk, max_length=length, truncation=True)
        cut += too_long
        counts += map(len, encoded["input_ids"])
        for name in names:
            joined = [value for text in encoded[name] for value in text]
            parts[name].append(torch.tensor(joined, dtype=torch.int32))
    _warn_of_cut_texts(cut, len(counts), length)

    # A classifier may read the last position. Any other model's positions count from the left.
    padding_side = "right"
    is_classifier = _classifies_texts(config)
    if is_classifier:
        padding_side = tokenizer.padding_side
    if targets is None:
        targets = torch.zeros(len(counts), dtype=torch.int64)
    return TokenizedTexts(
        values={name: torch.cat(parts[name]) for name in names},
        starts=torch.tensor([0, *counts]).cumsum(0),
        targets=targets,
        rows=torch.arange(len(counts)),
        padding={"input_ids": _padding_token(tokenizer, config, pretrained, is_classifier)},
        padding_side=padding_side,
        length=length,
    )


def tokenize_to_one_length(
    texts: list[str], pretrained: str, length: int | None
) -> dict[str, Tensor]:
    """Return token ids and an attention mask, [texts, length]. By default the longest just fits."""
    tokenizer = load_tokenizer(pretrained)
    config = from_pretrained("AutoConfig", pretrained, "data.pretrained")
    most = _most_tokens(tokenizer, config, pretrained, length, is_pair=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token_id = _padding_token(tokenizer, config, pretrained, is_needed=True)

    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    chunks = [texts[start : start + _TEXTS_AT_ONCE] for start in starts]
    counts = [len(ids) for chunk in chunks for ids in tokenizer(chunk, verbose=False)["input_ids"]]
    if not length:
        rounded_up = 8 * math.ceil(max(counts) / 8)
        length = min(rounded_up, most, _LONGEST_DEFAULT)
    _warn_of_cut_texts(sum(count > length for count in counts), len(texts), length)

    parts = [
        tokenizer(
            chunk,
            max_length=length,
            padding="max_length",
            truncation=True,
            return_attention_mask=True,
            return_tensors="pt",
        )
        for chunk in chunks
    ]
    return {
        key: torch.cat([part[key] for part in parts]) for key in ("input_ids", "attention_mask")
    }


def _most_tokens(
    tokenizer: Any, config: Any, pretrained: str, length: int | None, is_pair: bool
) -> int:
    """Return the model's limit, having checked that it takes `length` tokens."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if positions <= 0:
        positions = 2**20
    most = int(min(tokenizer.model_max_length, positions))
    fewest = tokenizer.num_special_tokens_to_add(pair=is_pair) + 1
    if length and not fewest <= length <= most:
        raise UserError(f"data.length={length}: {pretrained} takes from {fewest} to {most} tokens.")
    return most


def _warn_of_cut_texts(cut: int, count: int, length: int) -> None:
    if cut:
        log.warning("%d of %d texts are cut to data.length=%d tokens.", cut, count, length)


def _classifies_texts(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _padding_token(tokenizer: Any, config: Any, pretrained: str, is_needed: bool) -> int:
    for token in (tokenizer.pad_token_id, getattr(config.get_text_config(), "pad_token_id", None)):
        if token is not None:
            return int(token)
    # A classifier finds the end of a text by this token. For the others, the mask hides it.
    if is_needed:
        raise UserError(
            f"data.pretrained={pretrained}: has no padding token, so texts can't share a "
            "batch. Save the model to a folder with pad_token_id set in its config."
        )
    return 0
