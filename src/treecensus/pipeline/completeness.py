"""Marking the outputs of a partial run. Those of a complete run are not marked."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treecensus.errors import warn_partial_run

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from treecensus.io.vector.export import TableStream

_MAX_LISTED_TILES = 20


class Completeness(NamedTuple):
    """Whether the run `run_name` is partial, and the area that it observed."""

    run_name: str
    is_partial: bool
    missing_tiles: Sequence[str]
    observed_ha: float

    @property
    def fields(self) -> dict[str, Any]:
        """The values that mark an output; none for a complete run."""
        if not self.is_partial:
            return {}
        return {"run_state": "partial", "observed_ha": round(float(self.observed_ha), 4)}

    @property
    def tags(self) -> dict[str, str]:
        """`fields` as file metadata."""
        return {name: str(value) for name, value in self.fields.items()}

    @property
    def properties(self) -> dict[str, Any]:
        """`fields` as the properties of a STAC item."""
        fields = self.fields | {"missing_tiles": list(self.missing_tiles)}
        return {f"treecensus:{name}": fields[name] for name in fields} if self.is_partial else {}

    @classmethod
    def parse_properties(cls, run_name: str, properties: dict[str, Any]) -> Completeness | None:
        """Parse STAC item `properties`; return None if they do not mark a partial run."""
        if "treecensus:run_state" not in properties:
            return None
        missing_tiles = properties["treecensus:missing_tiles"]
        return cls(run_name, True, missing_tiles, properties["treecensus:observed_ha"])

    def warn_if_partial(self) -> None:
        """Warn of a partial run. Call this after writing outputs: a warning filter may raise."""
        if not self.is_partial:
            return
        tiles = format_tile_list(self.missing_tiles, _MAX_LISTED_TILES)
        cause = f"the result omits {tiles}" if tiles else "it has no summary"
        warn_partial_run(
            f"The run {self.run_name} is partial: {cause}. It observed {self.observed_ha:,.2f} ha."
        )

    def encode_csv(self, frame: pd.DataFrame) -> bytes:
        """Encode `frame` with `fields` as columns; an empty `frame` gets one row for them."""
        from treecensus.io.tables.writer import serialize_csv

        if columns := self._get_columns(list(frame.columns)):
            frame = (frame if len(frame) else frame.reindex([0])).assign(**columns)
        return serialize_csv(frame)

    def encode_parquet(self, frame: pd.DataFrame) -> bytes:
        """Encode `frame` with `tags` as schema metadata."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.Table.from_pandas(frame, preserve_index=False)
        tags = {f"treecensus:{name}": text for name, text in self.tags.items()}
        sink = pa.BufferOutputStream()
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | tags), sink)
        return bytes(sink.getvalue())

    def write_rows(self, rows: TableStream, path: Path, layer: str, tags: dict[str, str]) -> None:
        """Write `rows` with `fields` as metadata, or as columns in CSV and JSON."""
        from treecensus.io.vector.export import write_table_stream

        if self.is_partial and path.suffix.lower() in (".csv", ".json"):
            rows = _append_columns(rows, self._get_columns(rows.schema.names))
        write_table_stream(rows, path, layer, tags | self.tags)

    def _get_columns(self, existing: Sequence[str]) -> dict[str, Any]:
        """Return `fields` as columns, without replacing an `existing` per-row `observed_ha`."""
        renamed = {"observed_ha": "run_observed_ha"} if "observed_ha" in existing else {}
        return {renamed.get(name, name): value for name, value in self.fields.items()}


def format_tile_list(tile_ids: Sequence[str], max_count: int) -> str:
    return ", ".join(tile_ids[:max_count]) + (", …" if tile_ids[max_count:] else "")


def select_least_complete(runs: Sequence[Completeness]) -> Completeness:
    """Return the partial run with the least `observed_ha`, to mark an output of several runs."""
    return min(runs, key=lambda run: (not run.is_partial, run.observed_ha))


def _append_columns(rows: TableStream, columns: dict[str, Any]) -> TableStream:
    import pyarrow as pa

    def append_to_table(table: pa.Table) -> pa.Table:
        for name, value in columns.items():
            # `geometry` stays last, since reprojection moves it there.
            index = table.num_columns - ("geometry" in table.column_names)
            table = table.add_column(index, name, pa.repeat(value, len(table)))
        return table

    def iterate_batches() -> Iterator[tuple[pa.Table, str]]:
        row_count = 0
        for table, crs in rows.batches:
            row_count += len(table)
            yield append_to_table(table), crs
        if not row_count:
            yield append_to_table(pa.Table.from_pylist([{}], rows.schema)), rows.crs or ""

    return rows._replace(
        schema=append_to_table(rows.schema.empty_table()).schema, batches=iterate_batches()
    )
