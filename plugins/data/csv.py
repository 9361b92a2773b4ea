"""`data=csv`, the other name of `data=table`."""

import attrs

from .table import TableSource


@attrs.frozen(kw_only=True)
class Csv(TableSource):
    """Reads all that `TableSource` does. Its import path is part of its runs' fingerprints."""
