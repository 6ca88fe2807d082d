"""Batched reading and writing of GeoParquet 1.1."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shapely

from treecensus.geo.grid.lonlat import parse_crs
from treecensus.typing import GeometryArray

MEDIA_TYPE = "application/vnd.apache.parquet"
_BBOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")
ROWS_PER_GROUP = 65_536


def read_table(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read().replace_schema_metadata()


def read_batches(file: IO[bytes], columns: list[str]) -> Iterator[pa.Table]:
    for batch in pq.ParquetFile(file).iter_batches(ROWS_PER_GROUP, columns=columns):
        yield pa.table(batch).replace_schema_metadata()


def read_table_in_bounds(file: IO[bytes], bounds: Sequence[float] | None) -> pa.Table:
    """Read the rows whose bbox intersects `bounds`, skipping row groups outside them."""
    row_filter = None
    if bounds:
        west, south, east, north = (pc.field("bbox", name) for name in _BBOX_FIELDS)
        row_filter = (east >= bounds[0]) & (north >= bounds[1])
        row_filter &= (west <= bounds[2]) & (south <= bounds[3])
    return pq.read_table(file, filters=row_filter).replace_schema_metadata()


def serialize_table(table: pa.Table, crs: str | None) -> bytes:
    with TableWriter(sink := pa.BufferOutputStream(), table.schema, crs) as writer:
        writer.write(table)
    return bytes(sink.getvalue())


def decode_geometries(table: pa.Table) -> GeometryArray:
    shapes: GeometryArray = shapely.from_wkb(table["geometry"].to_numpy(zero_copy_only=False))
    return shapes


def set_geometries(table: pa.Table, shapes: GeometryArray) -> pa.Table:
    """Return `table` with `shapes` as its WKB `geometry` column."""
    attributes = table.drop_columns(
        [name for name in ("geometry", "bbox") if name in table.column_names]
    )
    return attributes.append_column("geometry", pa.array(shapely.to_wkb(shapes), pa.binary()))


def build_table_fields(schema: pa.Schema, row_count: int) -> dict[str, Any]:
    """Return the STAC table extension fields for `schema` and `row_count`."""
    columns = [{"name": field.name, "type": str(field.type)} for field in schema]
    return {"table:columns": columns, "table:row_count": row_count}


class TableWriter:
    """Writes tables to one Parquet file, or to GeoParquet if `crs` is set."""

    def __init__(
        self,
        path: Path | pa.NativeFile,
        schema: pa.Schema,
        crs: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        metadata = {f"treecensus:{name}": text for name, text in (tags or {}).items()}
        self._has_geometry, self.row_count = crs is not None, 0
        self._buffer: list[pa.Table] = []
        if crs:
            bbox_type = pa.struct([(name, pa.float64()) for name in _BBOX_FIELDS])
            schema = schema.append(pa.field("bbox", bbox_type))
            metadata["geo"] = json.dumps(_build_geo_metadata(crs))
        self._schema = schema = schema.with_metadata(metadata)
        self._writer = pq.ParquetWriter(path, schema, compression="zstd", compression_level=1)

    def __enter__(self) -> TableWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        self._writer.close()

    def write(self, table: pa.Table) -> None:
        self._buffer.append(table)
        self.row_count += len(table)
        if sum(map(len, self._buffer)) >= ROWS_PER_GROUP or len(self._buffer) > 1024:
            self._flush()

    def _flush(self) -> None:
        if sum(map(len, self._buffer)):
            table = pa.concat_tables(self._buffer)
            if self._has_geometry:
                bounds = shapely.bounds(decode_geometries(table)).T
                bboxes = pa.StructArray.from_arrays(bounds, _BBOX_FIELDS)
                table = table.append_column("bbox", bboxes)
            self._writer.write_table(table.cast(self._schema), 2 * ROWS_PER_GROUP)
        self._buffer.clear()


def _build_geo_metadata(crs: str) -> dict[str, Any]:
    column = {
        "encoding": "WKB",
        "geometry_types": [],
        "crs": parse_crs(crs).to_json_dict(),
        "covering": {"bbox": {name: ["bbox", name] for name in _BBOX_FIELDS}},
    }
    return {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
