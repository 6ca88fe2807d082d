"""GeoPackages for manual labelling."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyogrio
import shapely

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.io.store.outputs import OutputWriter
from treecensus.io.vector.geoparquet import set_geometries
from treecensus.pipeline.run_reader import RunReader
from treecensus.typing import GeometryArray

CROWNS_LAYER = "crowns"


class LabellingLayer(NamedTuple):
    """A GeoPackage layer with labelling `instructions`; `shapes` are in lon/lat."""

    instructions: str
    columns: Mapping[str, pa.Array]
    shapes: GeometryArray
    geometry_type: str = "MultiPolygon"


def check_geopackage_suffix(output_url: str) -> None:
    if not output_url.lower().endswith(".gpkg"):
        raise InputError(f"{output_url} must be a .gpkg file.")


def write_geopackage(
    output_url: str, reader: RunReader, layers: Mapping[str, LabellingLayer], writer: OutputWriter
) -> None:
    """Write `layers` in the tiles' CRS if they share one, else in the run's equal-area CRS."""
    tile_crs_set = {tile.properties["treecensus:results"]["crs"] for tile in reader.results.tiles}
    crs = tile_crs_set.pop() if len(tile_crs_set) == 1 else reader.run.plan.equal_area_crs
    tags = [f"{name}: {text}" for name, text in reader.results.completeness.tags.items()]
    with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
        path = Path(scratch_directory, "new.gpkg")
        for name, layer in layers.items():
            shapes = reproject_geometry(layer.shapes, LONLAT, crs)
            if layer.geometry_type == "MultiPolygon" and len(shapes):
                parts, shape_indices = shapely.get_parts(shapes, return_index=True)
                shapes = shapely.multipolygons(parts, indices=shape_indices)
            pyogrio.write_arrow(
                set_geometries(pa.table(layer.columns), shapes),
                path,
                layer=name,
                geometry_name="geometry",
                geometry_type=layer.geometry_type,
                crs=crs,
                layer_options={"DESCRIPTION": "; ".join([layer.instructions, *tags])},
            )
        writer.write_file(output_url, path)
