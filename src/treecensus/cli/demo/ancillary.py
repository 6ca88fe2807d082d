"""Synthetic zone and ancillary input files for a synthetic landscape."""

from pathlib import Path
from typing import Any

import geopandas
import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from treecensus.cli.demo.landscape import SyntheticLandscape
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.pyramid import write_raster

# 19.2 m
_CELL_PX = 32


class DemoLayerWriter:
    """Writes missing layers to `directory`; coordinates are fractions of the landscape size."""

    def __init__(self, directory: Path, landscape: SyntheticLandscape, grid: PixelGrid) -> None:
        self.directory, self.landscape, self.grid = directory, landscape, grid
        height, width = landscape.canopy.shape
        self._size_px = np.array([width, height])
        cells = landscape.canopy.reshape(height // _CELL_PX, _CELL_PX, -1, _CELL_PX)
        self.cover = cells.mean((1, 3))
        self.south, self.east = np.mgrid[0 : 1 : len(cells) * 1j, 0 : 1 : cells.shape[2] * 1j]
        directory.mkdir(parents=True, exist_ok=True)

    def write_raster(self, name: str, values: NDArray[Any], padding: int = 8) -> Path:
        """Write `values` at any cell size over the landscape, plus `padding` cells around it."""
        if not (path := self.directory / f"{name}.tif").exists():
            grid = self.grid.coarsen(int(self._size_px[0]) // values.shape[1])
            window = PixelWindow(0, 0, *values.shape[::-1]).pad(padding)
            raster_format = RasterFormat((name,), "float32", -1, "NEAREST")
            write_raster(path, grid, window, raster_format, np.pad(values, padding, "edge")[None])
        return path

    def write_shapes(self, name: str, shapes: Any, /, **fields: Any) -> Path:
        if not (path := self.directory / f"{name}.gpkg").exists():
            pixels = shapely.transform(shapes, lambda fractions: fractions * self._size_px)
            geometries = self.grid.to_map(pixels)
            geopandas.GeoDataFrame(fields, geometry=geometries, crs=self.grid.crs).to_file(path)
        return path

    def write_points(self, name: str, points_px: NDArray[np.float64], **fields: Any) -> Path:
        return self.write_shapes(name, shapely.points(points_px / self._size_px), **fields)

    def write_table(self, name: str, *lines: str) -> Path:
        if not (path := self.directory / f"{name}.csv").exists():
            path.write_text("\n".join(lines), encoding="utf-8")
        return path

    def write_zones(self, names: list[str]) -> Path:
        """Write three zones that meet near the centre and extend slightly beyond the imagery."""
        low, high, middle = -0.04, 1.04, (0.42, 0.5)
        north, south, east = [(0.36, low), (0.4, 0.3)], [(0.33, 0.8), (0.3, high)], (high, 0.62)
        rings = [
            [(low, low), *north, middle, *south, (low, high)],
            [*north, middle, (0.7, 0.6), east, (high, low)],
            [middle, *south, (high, high), east, (0.7, 0.6)],
        ]
        return self.write_shapes("zones", [shapely.Polygon(ring) for ring in rings], name=names)


def write_forest_layers(writer: DemoLayerWriter) -> dict[str, Any]:
    """Write the layers of a dead-trees run and return the settings that refer to them."""
    east, south = writer.east, writer.south
    outbreak = shapely.Point(0.5, 0.4).buffer(0.2)
    fire_perimeter = shapely.Point(0.8, 0.7).buffer(0.25)
    survey_shapes = [outbreak, shapely.box(0.02, 0.1, 0.25, 0.6)]
    types = np.digitize(east + 0.25 * np.sin(5 * south), (0.35, 0.8)) + 1
    names = "code,name", "1,Ponderosa pine", "2,Mixed conifer", "3,Red fir"
    return {
        "zones": writer.write_zones(["West Ridge", "North Basin", "South Flat"]),
        "analysis": {
            "forest_types": writer.write_raster("forest-types", types),
            "forest_type_names": writer.write_table("forest-types", *names),
            "live_trees": writer.write_raster("live-trees", 340 * writer.cover),
            "live_trees_per": "hectare",
            "hansen": writer.write_raster(
                "lossyear", 19 * (np.hypot(east - 0.5, south - 0.4) < 0.08)
            ),
            "surveys": writer.write_shapes(
                "surveys", survey_shapes, year=[2019, 2018], dca_code=[11000, 22000]
            ),
            "fires": writer.write_shapes("fires", [fire_perimeter], year=[2019]),
        },
    }


def write_farmland_layers(writer: DemoLayerWriter) -> dict[str, Any]:
    """Write a tree-cover run's layers and return its settings; rainfall spans 200-1400 mm."""
    woods = ndimage.gaussian_filter(writer.cover, 1.2)
    landcover = np.select([woods > 0.5, woods > 0.25, writer.south > 0.35], [10, 20, 40], 30)
    # Like a real coarse-resolution product, this layer omits scattered trees.
    coarse_pct = 100 * np.where(woods > 0.3, woods, 0)
    names = ["West Farms", "North Woods", "South Fields"]
    reported_rows = (f"{name},{ha},{ha / 8}" for name, ha in zip(names, (11, 9, 6), strict=True))
    return {
        "zones": writer.write_zones(names),
        "analysis": {
            "rainfall": writer.write_raster("rainfall", 200 + 1200 * writer.east),
            "rainfall_step_mm": 150,
            "landcover": writer.write_raster("landcover", landcover),
            "canopy_height": writer.write_raster("canopy-height", 26 * woods),
            "hansen": writer.write_raster("treecover2000", coarse_pct),
            "other_cover": writer.write_raster("other-cover", coarse_pct),
            "reported": writer.write_table(
                "reported", "zone,forest_ha,other_wooded_ha", *reported_rows
            ),
        },
    }
