"""Texts without labels, one on each line."""

import logging
from pathlib import Path

import attrs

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
)

from ..models.hf.architecture import refuse_other_modality
from .guides.texts import text_guide
from .locations import existing, split_files
from .splitting import divide_unlabelled
from .tokens import tokenize

log = logging.getLogger(__name__)
_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"}


@attrs.frozen(kw_only=True)
class Lines(DataSource):
    path: str | None = None
    encoding: str | None = None
    length: Positive | None = None
    pretrained: str | None = None
    batch_size: Positive = 32
    num_workers: Count = 0

    def load(self) -> Splits:
        if not self.pretrained:
            raise UserError(
                "data=lines: needs a tokenizer. Use model=hf with model.name, or set "
                "data.pretrained to a Hugging Face model."
            )
        refuse_other_modality(self.pretrained, "text", self.path)
        files = split_files(self.path, ".txt")
        texts: list[str] = []
        counts = {}
        for split, file in files.items():
            lines = self._read_lines(file)
            texts += lines.values()
            counts[split] = len(lines)
        split_rows = divide_unlabelled(counts, files["train"])

        tokens = tokenize([texts], self.pretrained, self.length)
        train, val, test = map(tokens.take, split_rows)
        log.info("%s: %d texts", self.path, len(texts))
        info = DataInfo(
            kind="unlabelled",
            input_shape=(tokens.length,),
            num_outputs=0,
            preprocessing={"tokenizer": self.pretrained},
        )
        return Splits(train=train, val=val or None, test=test, info=info)

    def input_guide(self, request: GuideRequest) -> InputGuide:
        return text_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        lines = self._read_lines(existing(path, "a text file", "predict.input"))
        tokenizer = info.preprocessing["tokenizer"]
        tokens = tokenize([list(lines.values())], tokenizer, info.input_shape[0])
        return NewInputs(samples=tokens, names=[f"line {number}" for number in lines])

    def _read_lines(self, file: Path) -> dict[int, str]:
        """Return the lines that are not blank, by their number."""
        if _TABLE_SUFFIXES.intersection(suffix.lower() for suffix in file.suffixes):
            log.warning(
                "%s: each whole line is read as a text. To read a column, use data=table with "
                "data.text=COLUMN.",
                file,
            )
        # Not `splitlines`, which also splits at form feeds and other marks inside a line.
        lines = read_text(file, encoding=self.encoding).split("\n")
        texts = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
        if not texts:
            raise UserError(f"{file}: is empty. Give a file with one text on each line.")
        return texts
