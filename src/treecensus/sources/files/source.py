"""Imagery from a file or a directory, local or in object storage."""

import logging

from shapely import Geometry

from treecensus.errors import InputError
from treecensus.sources.base import ImagerySource
from treecensus.sources.config import ImageryConfig, SatelliteImageryConfig
from treecensus.sources.files.scenes import read_imagery_scenes
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.scene import Scene, sort_by_priority

log = logging.getLogger(__name__)


class FileSource(ImagerySource):
    def search(self, options: ImageryConfig, area: Geometry | None, spec: InputSpec) -> list[Scene]:
        source = options.imagery
        satellite = options if isinstance(options, SatelliteImageryConfig) else None
        scenes = read_imagery_scenes(
            source, spec, options.bands, options.scale, satellite.stac if satellite else None
        )
        if satellite and (satellite.dates or satellite.phenology):  # A window may cross New Year.
            return sort_by_priority(scenes)
        return sort_by_priority(_filter_by_year(scenes, options.year, source))


def _filter_by_year(scenes: list[Scene], year: int | None, source: str) -> list[Scene]:
    """Keep the scenes of `year`, and assign `year` to those that have no year."""
    years = ", ".join(map(str, sorted({scene.year for scene in scenes if scene.year})))
    if year is None:
        if "," in years:
            log.warning("The files are from %s; where they overlap, the newest is used", years)
        return scenes
    year_scenes = [
        scene.model_copy(update={"year": year}) for scene in scenes if scene.year in (None, year)
    ]
    if not year_scenes:
        raise InputError(f"There is no imagery from {year} in {source}, only from {years}.")
    if len(year_scenes) < len(scenes):
        log.warning("Skipping %d files that are not from %d", len(scenes) - len(year_scenes), year)
    return year_scenes
