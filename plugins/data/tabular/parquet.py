"""Read Parquet files. Values become the text that a CSV file would hold, with no digit lost."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.plugin_api import UserError

from .columns import BLANK, MAX_CELLS, Column, Table, composed

log = logging.getLogger(__name__)
MAX_BYTES = 2**30
_ROWS_AT_ONCE = 1024


def is_parquet(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            start = stream.read(5)
    except OSError:
        return False  # the text reader names the cause
    # A header may begin with the name PAR1, but then text follows it.
    return start.startswith(b"PAR1") and start[4:] < b" " and start[4:] not in b"\t\r\n"


def read_parquet(file: Path) -> Table:
    content = _read_within_limits(file)
    if not content.num_rows:
        raise UserError(f"{file}: has no rows. Add some.")
    rows = np.arange(1, content.num_rows + 1)
    columns = []
    for name, values in zip(content.column_names, content.columns, strict=True):
        if name.startswith("__index_level_"):
            log.info("%s: %s is left out, as the index of a pandas frame.", file, name)
            continue
        reason = None
        try:
            cells = _as_text(values)
        except pa.ArrowException:
            cells = pa.repeat("", len(rows))
            reason = f"holds {values.type}"
        columns.append(Column(file, composed(name.strip(BLANK)), cells, rows, "row", reason))
    return Table(file, columns)


def _read_within_limits(file: Path) -> Any:
    import pyarrow.parquet as pq  # here, so that other formats do not pay for it

    too_large = UserError(
        f"{file}: is over the limit of {MAX_CELLS:,} cells or {MAX_BYTES:,} bytes unpacked. "
        "Use a smaller file."
    )
    batches = []
    size = 0
    try:
        # Given a name, pyarrow could take it for the address of a remote store.
        with file.open("rb") as stream:
            reader = pq.ParquetFile(stream, page_checksum_verification=True)
            if reader.metadata.num_rows * reader.metadata.num_columns > MAX_CELLS:
                raise too_large
            # In batches, because a small file can unpack to any size.
            for batch in reader.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                size += batch.nbytes
                if size > MAX_BYTES:
                    raise too_large
                batches.append(batch)
            return pa.Table.from_batches(batches, reader.schema_arrow)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{file}: is a damaged Parquet file ({error}). Copy or save it again."
        ) from error


def _as_text(values: Any) -> Any:
    text = values.cast(pa.large_string()).combine_chunks()
    return pc.utf8_trim(text.fill_null(""), BLANK)
