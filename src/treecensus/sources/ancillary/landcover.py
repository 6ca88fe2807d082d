"""The land-cover map that limits a run to forest, shrub and grass."""

from functools import cached_property
from typing import Any

import numpy as np
import shapely
from pydantic import BaseModel
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.sources.config import ImageryConfig
from treecensus.sources.files.scenes import read_scenes
from treecensus.sources.headers import RasterHeader
from treecensus.sources.registry import get_default_landcover
from treecensus.sources.scene import Scene

WORLDCOVER_CODES = {10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 100}
NLCD_CODES = {11, 12, 21, 22, 23, 24, 31, 41, 42, 43, 51, 52, 71, 72, 73, 74, 81, 82, 90, 95}
_DISABLED_VALUES = ("none", "false", "off")
NAMED_MAPS = ("worldcover", *_DISABLED_VALUES)
_CATEGORICAL_FIELDS: dict[str, Any] = {"bands": {"class": 1}, "scale": None}


class LandCover(BaseModel):
    scenes: list[Scene]
    keep: tuple[int, ...]

    @cached_property
    def _spatial_index(self) -> shapely.STRtree:
        return shapely.STRtree([scene.footprint for scene in self.scenes])

    def filter_by_area(self, area: Geometry) -> LandCover:
        indices = sorted(self._spatial_index.query(area, "intersects"))
        return LandCover(scenes=[self.scenes[index] for index in indices], keep=self.keep)


def find_landcover(options: ImageryConfig, area: Geometry) -> LandCover | None:
    """Return the map `options.landcover`, by default the imagery source's; None if disabled."""
    source = options.landcover or get_default_landcover(options.imagery)
    if source.lower() in _DISABLED_VALUES:
        return None

    def get_scene_fields(href: str, header: RasterHeader) -> dict[str, Any]:
        if len(header.color_interps) != 1:
            raise InputError(
                f"The land cover {href} must have one band of class codes, got "
                f"{len(header.color_interps)} bands."
            )
        codes = set(np.unique(np.nan_to_num(header.sample)).tolist()) - {0, header.nodata}
        if not options.landcover_keep and not (codes <= WORLDCOVER_CODES or codes <= NLCD_CODES):
            raise InputError(
                f"The land cover {href} has codes such as {sorted(codes)[:8]}, which are neither "
                "WorldCover nor NLCD codes. List the codes to map under `landcover_keep`."
            )
        return _CATEGORICAL_FIELDS

    if source.lower() == "worldcover":
        scenes = _search_worldcover(options, area)
    else:
        scenes = read_scenes(source, "land cover", get_scene_fields)
    codes_to_keep = options.landcover_keep or options.default_landcover_keep
    landcover = LandCover(scenes=scenes, keep=codes_to_keep)
    if not landcover.filter_by_area(area).scenes:
        raise InputError(
            f"The land cover {source} does not overlap the imagery. Set `landcover` to another "
            "source, or to `none`."
        )
    return landcover


def _search_worldcover(options: ImageryConfig, area: Geometry) -> list[Scene]:
    from treecensus.sources.stac import scenes

    # Two editions exist, of 2020 and 2021, and they must not be mixed.
    version = "1.0.0" if options.year and options.year <= 2020 else "2.0.0"
    version_filter = {"esa_worldcover:product_version": version}
    url = options.mirror_url or scenes.PLANETARY_COMPUTER
    items = scenes.search_items(
        url, "esa-worldcover", area, version_filter, bbox_degrees=scenes.WIDE_BBOX_DEGREES
    )
    return [
        scenes.build_asset_scene(item, "map", "signed", **_CATEGORICAL_FIELDS) for item in items
    ]
