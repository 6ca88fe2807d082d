"""Layer access for local vector files, through GDAL or, for GeoParquet, Arrow."""

import json
import mmap
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
from numpy.typing import NDArray

from treecensus.geo.grid.lonlat import LONLAT, get_transformer, parse_crs

Bounds = tuple[float, float, float, float]
# The CRS, the WKB of each feature, and the attribute columns by name.
LayerContent = tuple[str | None, NDArray[Any], dict[str, NDArray[Any]]]
_MISSPELT_TYPE_PATTERN = re.compile(rb'"type"\s*:\s*"(?!Feature")\s*(?i:feature)\W?\s*"')


class VectorLayer(NamedTuple):
    """A layer, loaded by `read(include_fields, lonlat_bounds, max_features)`."""

    name: str
    read: Callable[[bool, Bounds | None, int], LayerContent]
    # Uncompressed size, for compressed formats.
    size_bytes: int = 0


def iter_layers(path: Path) -> Iterator[VectorLayer]:
    """Yield the layers of `path` that have geometries."""
    if path.suffix.lower() == ".parquet":  # pyogrio's wheels have no driver for it.
        metadata = pq.read_metadata(path)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        size_bytes = sum(group.total_byte_size for group in row_groups)
        yield VectorLayer(path.stem, partial(_read_parquet, path), size_bytes)
        return
    for name, geometry_type in pyogrio.list_layers(path):
        if geometry_type is not None:
            yield VectorLayer(str(name), partial(_read_with_gdal, path, name))


def _read_with_gdal(
    path: Path, name: str, fields: bool, bounds: Bounds | None, max_features: int
) -> LayerContent:
    meta, _, wkb, columns = pyogrio.raw.read(
        path,
        layer=name,
        columns=None if fields else [],
        force_2d=True,
        bbox=bounds and _project_bounds(bounds, pyogrio.read_info(path, layer=name)["crs"]),
        max_features=max_features,
    )
    if path.suffix.lower() in (".geojson", ".json") and not bounds and len(wkb) < max_features:
        _check_no_skipped_features(path, len(wkb))
    return meta["crs"], wkb, dict(zip(meta["fields"], columns, strict=True))


def _check_no_skipped_features(path: Path, count: int) -> None:
    """Raise if GDAL silently skipped a GeoJSON feature with a misspelt type."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        has_misspelt_type = bool(_MISSPELT_TYPE_PATTERN.search(text))
        if has_misspelt_type and len(re.findall(rb'"geometry"\s*:', text)) > count:
            raise ValueError('the "type" of each feature must be exactly "Feature"')


def _project_bounds(bounds: Bounds, crs: str | None) -> Bounds | None:
    """Project `bounds` to `crs`; return None if the result is not a finite, ordered box."""
    if crs is None or parse_crs(crs).is_engineering or bounds[0] > bounds[2]:
        return None
    projected_bounds = get_transformer(LONLAT, crs).transform_bounds(*bounds)
    west, south, east, north = projected_bounds
    return projected_bounds if -1e9 < west < east < 1e9 and -1e9 < south < north < 1e9 else None


def _read_parquet(path: Path, fields: bool, _: Bounds | None, max_features: int) -> LayerContent:
    with pq.ParquetFile(path) as file:
        geo = json.loads((file.metadata.metadata or {}).get(b"geo", "{}"))
        name = geo.get("primary_column")
        if not name or geo["columns"][name]["encoding"] != "WKB":
            raise ValueError("it is not GeoParquet with WKB geometries")
        names = file.schema_arrow.names if fields else [name]
        batch = next(file.iter_batches(max_features, columns=names), None)
        table = file.schema_arrow.empty_table() if batch is None else pa.table(batch)
    columns = {column: table[column].to_numpy() for column in names}
    crs = geo["columns"][name].get("crs", LONLAT)
    return json.dumps(crs) if isinstance(crs, dict) else crs, columns.pop(name), columns
