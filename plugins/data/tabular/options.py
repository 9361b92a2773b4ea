"""The config keys of `data=table`. docs/data.md explains each."""

from typing import Literal

import attrs

from runner.plugin_api import Positive, UserError

from .labels import Classes

Decimal = Literal["point", "comma"]
Name = str | int  # a column called 7 reaches the config as a number
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@attrs.frozen(kw_only=True)
class TableOptions:
    """A key that may be left out defaults to None, which no fingerprint includes."""

    path: str | None = None
    target: Name | None = None
    kind: Literal["classification", "regression"] | None = None
    classes: Classes = None
    ignore: tuple[Name, ...] = ()
    categorical: tuple[Name, ...] = ()
    standardize: bool = True
    missing: Literal["error", "drop", "fill"] | None = None
    header: bool | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    decimal: Decimal | None = None
    encoding: str | None = None
    text: Name | tuple[Name, ...] | None = None
    length: Positive | None = None
    pretrained: str | None = None

    def __attrs_post_init__(self) -> None:
        character = self.delimiter_character
        if character is not None and (len(character) != 1 or character in '"\r\n\0'):
            raise UserError(
                f"data.delimiter={self.delimiter!r}: is not a character that can separate cells. "
                "Give one, or write tab, space, comma or semicolon."
            )
        if isinstance(self.text, tuple) and len(set(self.text_columns)) not in (1, 2):
            raise UserError(f"data.text={list(self.text)}: name one column, or two for pairs.")
        if len(set(self.text_columns)) < len(self.text_columns):
            raise UserError(f"data.text={self.text_columns}: names a column twice. List each once.")

    @property
    def text_columns(self) -> list[str]:
        if self.text is None:
            return []
        if isinstance(self.text, tuple):
            return [str(name) for name in self.text]
        return [str(self.text)]

    @property
    def delimiter_character(self) -> str | None:
        if self.delimiter is None:
            return None
        return _DELIMITER_NAMES.get(self.delimiter, self.delimiter)

    @property
    def allows_missing(self) -> bool:
        return self.missing in ("drop", "fill")
