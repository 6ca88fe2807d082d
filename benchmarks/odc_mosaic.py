"""Baseline: a first-clear-pixel COG mosaic with odc-stac, without histogram matching."""

import argparse
import datetime as dt
from functools import reduce
from pathlib import Path

import odc.stac
import pystac
import rasterio
import shapely
from odc.geo.xr import write_cog
from rasterio.warp import transform_bounds

_BANDS = ("blue", "green", "red", "nir")
_EXTENSIONS = [
    f"https://stac-extensions.github.io/{name}/v1.1.0/schema.json"
    for name in ("projection", "raster", "eo")
]


def build_item(path: Path) -> pystac.Item:
    with rasterio.open(path) as dataset:
        bounds = transform_bounds(dataset.crs, "EPSG:4326", *dataset.bounds)
        projection = {
            "epsg": dataset.crs.to_epsg(),
            "shape": dataset.shape,
            "transform": dataset.transform[:6],
        }
    timestamp = dt.datetime.strptime(f"{path.name[:15]}Z", "%Y%m%d_%H%M%S%z")
    properties = {f"proj:{key}": value for key, value in projection.items()}
    outline = shapely.box(*bounds).__geo_interface__
    item = pystac.Item(
        path.stem, outline, list(bounds), timestamp, properties, stac_extensions=_EXTENSIONS
    )
    udm2 = path.with_name(path.name.replace("AnalyticMS_SR", "udm2"))
    for name, href, bands, dtype in (
        ("sr", path, _BANDS, "uint16"),
        ("udm2", udm2, ["clear"], "uint8"),
    ):
        fields = {
            "eo:bands": [{"name": band} for band in bands],
            "raster:bands": [{"data_type": dtype, "nodata": 0}] * len(bands),
        }
        item.add_asset(
            name, pystac.Asset(str(href), None, None, pystac.MediaType.COG, ["data"], fields)
        )
    return item


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("scenes", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--best", action="store_true", help="use multithreaded zstd at level 1")
    arguments = parser.parse_args()
    items = [build_item(path) for path in sorted(arguments.scenes.glob("*_SR.tif"))]
    scenes = odc.stac.load(items, [*_BANDS, "clear"], groupby="id", chunks={"x": 2048, "y": 2048})
    clear = scenes[list(_BANDS)].to_dataarray("band").where(scenes["clear"] == 1, 0)
    layers = (clear.isel(time=index, drop=True) for index in range(len(items)))
    mosaic = reduce(lambda first, later: first.where(first > 0, later), layers)
    tuned_options = {"compress": "zstd", "zstd_level": 1, "num_threads": "ALL_CPUS"}
    write_cog(
        mosaic.compute(),
        arguments.out,
        overwrite=True,
        nodata=0,
        **tuned_options if arguments.best else {},
    )


if __name__ == "__main__":
    main()
