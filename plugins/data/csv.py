"""`data=csv`, the other name of `data=table`."""

import attrs

from runner.plugin_api import Splits

from .table import TableSource


@attrs.frozen(kw_only=True)
class Csv(TableSource):
    """Reads all that `TableSource` does. Its import path is part of its runs' fingerprints."""

    def load(self) -> Splits:
        """Pad a column of labelled texts to one length, which stored runs were made with."""
        from .tabular.splits import load_splits

        is_one_labelled_text = self.target is not None and len(self.text_columns) < 2
        return load_splits(self, pads_to_one_length=is_one_labelled_text)
