"""The format of the Cloud-Optimized GeoTIFFs that `pyramid` writes."""

from typing import NamedTuple

MEDIA_TYPE = "image/tiff; application=geotiff; profile=cloud-optimized"


class RasterFormat(NamedTuple):
    """A raster's band names and encoding. `overviews` is AVERAGE or NEAREST."""

    bands: tuple[str, ...]
    dtype: str
    nodata: float
    overviews: str
    compression: str = "ZSTD"
