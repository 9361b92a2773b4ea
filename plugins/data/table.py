"""Tables in CSV, JSON Lines or Parquet: numbers and categories or texts, and maybe a target."""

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
)

from .guides.tables import table_guide
from .tabular.options import TableOptions


@attrs.frozen(kw_only=True)
class TableSource(TableOptions, DataSource):
    """The methods import their work when they are called, because it needs pyarrow."""

    batch_size: Positive = 32
    num_workers: Count = 0

    def load(self) -> Splits:
        from .tabular.splits import load_splits

        return load_splits(self, pads_to_one_length=False)

    def input_guide(self, request: GuideRequest) -> InputGuide:
        return table_guide(request)

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        from .tabular.new_rows import read_new_rows

        return read_new_rows(path, info, self)
