"""Plots with crown outlines, and control plots without crowns."""

import logging
from dataclasses import dataclass

import numpy as np
import shapely

from treecensus.geo.grid.lonlat import to_lonlat
from treecensus.io.vector.labels import read_crowns, read_labels
from treecensus.products.dead_trees.training.config import ControlConfig, CrownDatasetConfig
from treecensus.sources.input_spec import InputSpec
from treecensus.training.datasets import (
    BasePlot,
    ShapeIndex,
    load_scenes,
    require_plots,
    split_areas,
)
from treecensus.typing import GeometryArray

log = logging.getLogger(__name__)
# Buffer for the shadows and branches that extend beyond an outline.
_EXCLUSION_PX = 6


@dataclass(frozen=True)
class CrownPlot(BasePlot):
    crowns: GeometryArray

    @property
    def has_positives(self) -> bool:
        return bool(len(self.crowns))

    @property
    def label_bytes(self) -> bytes:
        return b"".join(crown.wkb for crown in self.crowns)


def load_labelled_plots(options: CrownDatasetConfig, input_spec: InputSpec) -> list[CrownPlot]:
    labels = read_labels(options.labels, options.areas)
    crown_index = ShapeIndex(labels.crowns)
    areas = [to_lonlat(area, labels.areas.crs) for area in labels.areas.shapes]
    plots = [
        CrownPlot(grid, area, scenes, crown_index.query_shapes(area, grid))
        for grid, area, scenes in split_areas(areas, load_scenes(options, input_spec), input_spec)
    ]
    require_plots(plots, options.labels, options.imagery)
    area_ha = sum(plot.area.area for plot in plots) * input_spec.pixel_m**2 / 1e4
    outline_count = len(labels.crowns.shapes)
    log.info("%d labelled plots, %.1f ha, from %d outlines", len(plots), area_ha, outline_count)
    return plots


def load_control_plots(control: ControlConfig, input_spec: InputSpec) -> list[CrownPlot]:
    scenes = load_scenes(control, input_spec)
    exclusion_index = ShapeIndex(read_crowns(control.exclude)) if control.exclude else None
    plots = []
    footprints = [scene.footprint for scene in scenes]
    for grid, area, nearby_scenes in split_areas(footprints, scenes, input_spec):
        if exclusion_index:
            excluded_shapes = exclusion_index.query_shapes(area, grid)
            area -= shapely.union_all(shapely.buffer(excluded_shapes, _EXCLUSION_PX))
        if area.area >= 1:
            plots.append(CrownPlot(grid, area, nearby_scenes, np.empty(0, object)))
    return plots
