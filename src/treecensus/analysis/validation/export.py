"""Export of a result table to a file."""

import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa

from treecensus.errors import InputError
from treecensus.io.store import Store
from treecensus.io.store.outputs import OutputWriter
from treecensus.io.vector.export import TABULAR_SUFFIXES, TableStream
from treecensus.pipeline.completeness import Completeness


def check_output_url(url: str) -> None:
    if not url.lower().endswith(TABULAR_SUFFIXES):
        raise InputError(f"Unsupported table format for {url}. Use {', '.join(TABULAR_SUFFIXES)}.")


def save_dataframe(
    frame: pd.DataFrame, url: str, writer: OutputWriter, completeness: Completeness
) -> None:
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
        path = Path(scratch_directory, Store.split_url(url)[1])
        completeness.write_rows(TableStream(table.schema, [(table, "")]), path, "", {})
        writer.write_file(url, path)
