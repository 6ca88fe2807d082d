"""Hansen Global Forest Change layers, identified by file name."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from treecensus.errors import InputError
from treecensus.io.raster.reader import RasterPool
from treecensus.io.tables.names import normalize_name
from treecensus.sources.ancillary.rasters import (
    Float32Array,
    MapSampler,
    check_single_map,
    list_map_scenes,
)
from treecensus.sources.scene import Scene

COVER_LAYER, LOSS_LAYER = "treecover", "lossyear"
# Loss years are encoded as 1 for 2001, or in some exports as four digits.
_VALID_RANGES = {COVER_LAYER: (0, 100), LOSS_LAYER: (0, 2200), "gain": (0, 1), "datamask": (0, 2)}
# Gain is mapped where non-forest land has reached this cover.
_GAIN_COVER_PCT = 50
# Samples a raster at the caller's locations.
SampleFunction = Callable[[MapSampler], Float32Array]


def find_hansen_scenes(source: str, primary_layer: str) -> list[Scene]:
    layers = _group_by_layer(list_map_scenes(source, "Hansen map"), primary_layer)
    if primary_layer not in layers:
        raise InputError(f"The Hansen map {source} has no file with {primary_layer} in its name.")
    layer_names = _VALID_RANGES if primary_layer == COVER_LAYER else (LOSS_LAYER, "datamask")
    for scenes in layers.values():
        check_single_map(scenes, "Hansen map")
    return [scene for name in layer_names for scene in layers.get(name, ())]


def _group_by_layer(scenes: Sequence[Scene], default_layer: str) -> dict[str, list[Scene]]:
    layers = defaultdict(list)
    for scene in scenes:
        matches = (name for name in _VALID_RANGES if name in normalize_name(scene.name))
        layers[next(matches, default_layer)].append(scene)
    return layers


class HansenSampler:
    """Samples the layers as of the end of `last_year`; unlabelled files are `primary_layer`."""

    def __init__(
        self, scenes: Sequence[Scene], pool: RasterPool, primary_layer: str, last_year: int
    ) -> None:
        layers = {primary_layer: [], **_group_by_layer(scenes, primary_layer)}
        # A GIS often tags 0 as nodata in these layers, to render it transparent.
        self._samplers = {
            name: MapSampler(layer_scenes, pool, _VALID_RANGES[name], zero_is_valid=True)
            for name, layer_scenes in layers.items()
        }
        self._last_year = last_year

    def sample_loss_year(self, sample_map: SampleFunction) -> Float32Array:
        """Return the year of forest loss, or 0 where there is none."""
        year = sample_map(self._samplers[LOSS_LAYER])
        year[(year > 0) & (year < 1000)] += 2000
        year[year > self._last_year] = 0
        return self._apply_datamask(year, sample_map)

    def sample_cover_pct(self, sample_map: SampleFunction) -> Float32Array:
        """Return the cover of 2000 with gain added, then loss removed, as in Reiner et al."""
        cover_pct = sample_map(self._samplers[COVER_LAYER])
        if "gain" in self._samplers:
            has_gain = sample_map(self._samplers["gain"]) == 1
            cover_pct[has_gain & (cover_pct < _GAIN_COVER_PCT)] = _GAIN_COVER_PCT
        if LOSS_LAYER not in self._samplers:
            return self._apply_datamask(cover_pct, sample_map)
        no_loss: Float32Array = 1 - np.sign(self.sample_loss_year(sample_map))
        return cover_pct * no_loss

    def _apply_datamask(self, values: Float32Array, sample_map: SampleFunction) -> Float32Array:
        if "datamask" in self._samplers:
            values[sample_map(self._samplers["datamask"]) == 0] = np.nan
        return values
