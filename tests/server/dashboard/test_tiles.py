"""Map tiles of float rasters, from the stored record and item to the PNG."""

from datetime import UTC, datetime
from io import BytesIO
from types import SimpleNamespace

import morecantile
import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.transform import from_bounds

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.pipeline.catalog.entries import Asset, CatalogEntry, RasterPart
from treecensus.pipeline.catalog.items import publish_item
from treecensus.pipeline.catalog.json_cache import CachedItem
from treecensus.pipeline.catalog.layout import RunPaths
from treecensus.products.registry import PRODUCTS
from treecensus.server.dashboard.tiles import render_tile

LAYER = "mortality-pct-100m"
TILE = morecantile.Tile(1400, 3170, 13)


def publish_float_raster(store, values, nodata):
    """Return the item of a raster that covers TILE, after a round trip through its record."""
    transform = from_bounds(*morecantile.tms.get("WebMercatorQuad").xy_bounds(TILE), 4, 4)
    profile = {"width": 4, "height": 4, "count": 1, "dtype": "float32", "nodata": nodata}
    with rasterio.MemoryFile() as file:
        with file.open("GTiff", crs="EPSG:3857", transform=transform, **profile) as dataset:
            dataset.write(values, 1)
        store.write("data/grid.tif", file.read())
    part = RasterPart(
        layer=LAYER,
        lattice=PixelGrid("EPSG:3857", tuple(transform)[:6]),
        box=PixelWindow(0, 0, 4, 4),
        form=RasterFormat(("value",), "float32", nodata, "AVERAGE"),
    )
    entry = CatalogEntry(
        id="summary",
        collection="summarize",
        geometry={"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, 1], [0, 0]]]},
        start=datetime.now(UTC),
        end=datetime.now(UTC),
        assets={"grid": Asset(path="data/grid.tif", media_type=None, checksum="0", part=part)},
    )
    paths = RunPaths("run")
    publish_item(
        store, paths, "dead-trees", CatalogEntry.model_validate_json(entry.model_dump_json())
    )
    return CachedItem.from_bytes(
        store.read_required(paths.get_item_path(entry.collection, entry.id))
    )


@pytest.mark.parametrize("nodata", [np.nan, -np.inf, -9999.9, float(np.finfo(np.float32).min)])
def test_float_nodata_is_transparent_and_values_are_clipped(tmp_path, nodata):
    store = Store(str(tmp_path))
    item = publish_float_raster(store, np.tile(np.float32([nodata, -1, 4, 1e38]), (4, 1)), nodata)
    run = SimpleNamespace(store=store, plan=None)
    index = SimpleNamespace(run=run, product=PRODUCTS["dead-trees"])
    snapshot = SimpleNamespace(index=index, get_outputs=lambda _: [item])
    with RasterPool() as pool:
        content = render_tile(snapshot, pool, LAYER, TILE.z, TILE.x, TILE.y)
    # The ramp spans 0 to 10 %, over which alpha is 30 + 1.75 times the byte value.
    assert np.array(Image.open(BytesIO(content)))[128, 32::64, 3].tolist() == [0, 30, 208, 255]
