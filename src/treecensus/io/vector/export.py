"""Streaming export of tables to CSV, JSON, Parquet, GeoJSON and GeoPackage."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv
import shapely

from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.io.vector.geoparquet import TableWriter, decode_geometries, set_geometries

TABULAR_SUFFIXES = (".csv", ".parquet", ".json")
SPATIAL_SUFFIXES = (".gpkg", ".parquet", ".geoparquet", ".geojson", ".csv")


class TableStream(NamedTuple):
    """A table as (batch, CRS) pairs. It has a geometry column if `crs` is set."""

    schema: pa.Schema
    batches: Iterable[tuple[pa.Table, str]]
    crs: str | None = None

    def iter_tables(self, crs: str) -> Iterator[pa.Table]:
        for table, table_crs in self.batches:
            if self.crs and table_crs != crs:
                shapes = reproject_geometry(decode_geometries(table), table_crs, crs)
                yield set_geometries(table, shapes)
            else:
                yield table


def write_table_stream(stream: TableStream, path: Path, layer: str, tags: dict[str, str]) -> None:
    """Write `stream` in the format of the suffix of `path`.

    GeoJSON and CSV are in longitude and latitude. `tags` go into the metadata of formats that
    support it.
    """
    suffix = path.suffix.lower()
    if suffix == ".csv":
        _write_csv(stream, path)
    elif suffix == ".json":
        records = [record for table in stream.iter_tables("") for record in table.to_pylist()]
        path.write_text(json.dumps(records, indent=1), encoding="utf-8")
    elif suffix.endswith("parquet"):
        with TableWriter(path, stream.schema, stream.crs, tags) as writer:
            for table in stream.iter_tables(stream.crs or ""):
                writer.write(table)
    else:
        _write_with_gdal(stream, path, layer, tags)


def _write_with_gdal(stream: TableStream, path: Path, layer: str, tags: dict[str, str]) -> None:
    import pyogrio

    is_geojson = path.suffix.lower() == ".geojson"
    crs = LONLAT if is_geojson else str(stream.crs)
    errors = []

    def iter_batches() -> Iterator[pa.RecordBatch]:
        try:
            for table in stream.iter_tables(crs):
                yield from table.to_batches()
        except Exception as error:  # GDAL would report it without its cause
            errors.append(error)

    pyogrio.write_arrow(
        pa.RecordBatchReader.from_batches(stream.schema, iter_batches()),
        path,
        layer=layer,
        driver="GeoJSON" if is_geojson else "GPKG",
        geometry_name="geometry",
        geometry_type="Polygon",
        crs=crs,
        layer_options={"DESCRIPTION": "; ".join(f"{name}: {text}" for name, text in tags.items())}
        | ({"RFC7946": "YES", "COORDINATE_PRECISION": "9"} if is_geojson else {}),
    )
    if errors:
        raise errors[0]


def _write_csv(stream: TableStream, path: Path) -> None:
    with pyarrow.csv.CSVWriter(path, _to_csv_table(stream.schema.empty_table()).schema) as writer:
        for table in stream.iter_tables(LONLAT):
            writer.write_table(_to_csv_table(table))


def _to_csv_table(table: pa.Table) -> pa.Table:
    """Convert geometries to WKT, and escape text that a spreadsheet would evaluate as a formula."""
    from treecensus.io.tables.writer import escape_csv_formulas

    for index, field in enumerate(table.schema):
        if field.name == "geometry":
            wkt = shapely.to_wkt(decode_geometries(table), rounding_precision=9)
            column = pa.array(wkt, pa.string())
        elif field.type in (pa.string(), pa.large_string()):
            column = escape_csv_formulas(table[index])
        else:
            continue
        table = table.set_column(index, field.name, column)
    return table.rename_columns(escape_csv_formulas(pa.array(table.column_names)).to_pylist())
