"""The postprocess step: delineate crowns from energy levels and sample the ancillary layers."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.crowns.delineation import CrownArrays, delineate_crowns
from treecensus.geo.crowns.energy import MAX_CROWN_RADIUS_PX
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.composite import MosaicPatch
from treecensus.geo.zonal.cells import Records
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.crown_tables import CrownWriter, TileCrowns, partition_crowns
from treecensus.pipeline.step import StepResults
from treecensus.pipeline.steps import infer
from treecensus.pipeline.steps.mosaic import MosaicReader
from treecensus.pipeline.steps.tile_mask import PaddedWindow, plan_padded_windows
from treecensus.products.dead_trees.config import DeadTreesPostprocessParameters
from treecensus.products.dead_trees.correction import LabelCounter
from treecensus.products.dead_trees.inference import ENERGY_FORMAT, ENERGY_LAYER
from treecensus.products.dead_trees.stage import classify_colours
from treecensus.products.dead_trees.zonal import DeadTreesZonalAccumulator
from treecensus.runtime import prefetch_map

CROWN_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("tile", pa.string()),
        ("area_m2", pa.float64()),
        ("stage", pa.string()),
        ("colour_class", pa.string()),
        ("eccentricity", pa.float64()),
        ("confidence", pa.float64()),
        ("longitude", pa.float64()),
        ("latitude", pa.float64()),
        ("image_date", pa.date32()),
        ("image_year", pa.int32()),
        ("scene", pa.string()),
        ("geometry", pa.binary()),
    ]
)
# Constant, so that even crowns wider than the padding do not depend on any setting.
_WINDOW_PX = 1024


class _WindowResult(NamedTuple):
    crowns: TileCrowns
    fragments: list[Records]
    label_counts: dict[str, float]


def postprocess_tile(
    parameters: DeadTreesPostprocessParameters, context: StepContext
) -> StepResults:
    extractor = _CrownExtractor(parameters, context)
    crs, accumulator = extractor.mosaic.grid.crs, extractor.accumulator
    windows = plan_padded_windows(extractor.mosaic.region, _WINDOW_PX, MAX_CROWN_RADIUS_PX)
    label_counts: Counter[str] = Counter()
    with CrownWriter(context, CROWN_SCHEMA, crs, accumulator.annotate_crowns) as writer:
        outputs = prefetch_map(extractor.process_window, windows, context.compute.thread_count)
        for result in context.track_progress(outputs, len(windows)):
            label_counts.update(result.label_counts)
            writer.write(result.crowns)
            accumulator.add_fragments(result.fragments)
    results: StepResults = {
        "crs": crs,
        "crowns": writer.owned_writer.row_count,
        "observed_m2": accumulator.save_sums(),
    }
    return results | ({"label_check": dict(label_counts)} if parameters.labels else {})


class _CrownExtractor:
    def __init__(self, parameters: DeadTreesPostprocessParameters, context: StepContext) -> None:
        self.mosaic = mosaic = MosaicReader(context)
        self._parameters = parameters
        self.accumulator = DeadTreesZonalAccumulator(parameters, context, mosaic.tile_mask)
        self._energy = context.get_upstream_output(infer.NAME).open_raster(
            ENERGY_LAYER, ENERGY_FORMAT, context.store, context.pool
        )
        bands = list(mosaic.scenes[0].bands)
        self._rgb_indices = [bands.index(band) for band in ("red", "green", "blue")]
        self._scenes = pa.table(
            {
                "image_date": pa.array([scene.date for scene in mosaic.scenes], pa.date32()),
                "image_year": pa.array([scene.year for scene in mosaic.scenes], pa.int32()),
                "scene": [scene.name for scene in mosaic.scenes],
            }
        )
        self._label_counter = None
        if parameters.labels:
            labels, crs = context.store.read_required(parameters.labels), parameters.equal_area_crs
            self._label_counter = LabelCounter(labels, mosaic.tile, mosaic.grid, crs)

    def process_window(self, padded_window: PaddedWindow) -> _WindowResult:
        (core, window), grid, tile_mask = padded_window, self.mosaic.grid, self.mosaic.tile_mask
        energy = self._energy.read(window)
        has_crowns = ((energy[0] != 0) & (energy[0] != UNOBSERVED)).any()
        image = self.mosaic.read(window) if has_crowns else MosaicPatch.create_empty(4, window)
        crowns = delineate_crowns(energy, image.bands, window, core)
        min_area_px = self._parameters.min_area_m2 / grid.pixel_m**2
        crowns = crowns.apply_thresholds(self._parameters.min_confidence, min_area_px)
        columns = self._build_columns(crowns, image, window)
        tile_crowns = partition_crowns(crowns, columns, CROWN_SCHEMA, tile_mask, window)
        core_levels = energy[0][core.to_slices(window)]
        observed_mask = (core_levels != UNOBSERVED) & tile_mask.read_mask(core)
        fragments, label_counts = self.accumulator.measure_window(observed_mask, core), {}
        if self._label_counter:
            centroids = crowns.centroid[tile_crowns.is_owned]
            label_counts = self._label_counter.count_window(core, observed_mask, centroids)
        return _WindowResult(tile_crowns, fragments, label_counts)

    def _build_columns(
        self, crowns: CrownArrays, image: MosaicPatch, window: PixelWindow
    ) -> dict[str, Any]:
        classes = classify_colours(crowns.colour[:, self._rgb_indices] / 255)
        columns, rows = (crowns.first_pixel - window[:2]).T
        scenes = self._scenes.take(image.scene[rows, columns] - 1)
        return {
            "stage": np.where(classes == "brown", "brown", "grey"),
            "colour_class": classes,
            "confidence": crowns.confidence.round(4),
            **dict(zip(scenes.column_names, scenes.columns, strict=True)),
        }
