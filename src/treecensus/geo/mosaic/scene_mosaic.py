"""Multi-date mosaic in which each scene fills the remaining gaps and is matched to a reference.

Every pixel comes from one scene. There is no temporal averaging, because two acquisitions of a
small crown are never exactly co-registered. Cloud masks miss the thin fringes of clouds, which
cause the worst seams, so a fringe is used only where no better scene exists.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treecensus.geo.grid.aggregation import sum_blocks
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.composite import SceneComposite, SceneLayer
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.geo.mosaic.histogram_matching import (
    MIN_MATCH_CELLS,
    MatchingCurve,
    decode_reflectance,
    fit_curve,
)
from treecensus.runtime import prefetch_map
from treecensus.typing import BoolArray, ByteArray

BandCurves = tuple[MatchingCurve, ...] | None
CLEAR, OBSCURED = 1, 2
# Cell grades: some pixels are clear; all are clear; all are clear and outside any cloud fringe.
_PARTLY_CLEAR, _FULLY_CLEAR, _FRINGE_FREE = 1, 2, 3
# Fringe depth is the number of thresholds exceeded by the obscured fraction within this radius.
_FRINGE_CELLS, _FRINGE_THRESHOLDS = 3, (0.05, 0.1, 0.2, 0.3, 0.4, 0.55)
# Files are decoded in blocks of about this size, so sampling and skipping use the same blocks.
_BLOCK_PX = 256
_MASK_WINDOW_PX = 2560
_SAMPLE_BLOCKS = 32
_MIN_LOCAL_MATCH_CELLS = 10 * MIN_MATCH_CELLS


class MosaicInput(NamedTuple):
    """A scene's cloud mask (CLEAR, OBSCURED or 0), and a factory for its imagery given curves."""

    cloud_mask: SceneLayer
    open_imagery: Callable[[BandCurves], SceneLayer]


class HistogramMatch(NamedTuple):
    """A scene's matching target, the number of cells fitted, and one curve per band."""

    target: Literal["reference", "scenes", "nothing"] = "nothing"
    cell_count: int = 0
    curves: BandCurves = None


class MosaicResult(NamedTuple):
    composite: SceneComposite
    # The pixel windows outside which the composite is empty.
    data_windows: list[PixelWindow]
    # The input index of each scene used, in order of scene number.
    scene_indices: list[int]
    matches: list[HistogramMatch]


@dataclass
class _SceneState:
    scene_index: int
    source: MosaicInput
    # The file's blocks within the coverage grid, in row-major order and mosaic pixels.
    blocks: list[PixelWindow]
    # The grade and fringe depth of each cell in `window`.
    window: PixelWindow
    grades: ByteArray
    fringe_depth: ByteArray
    # The cells that this scene supplies entirely, and those that it may supply in part.
    owned_mask: BoolArray = field(init=False)
    partial_mask: BoolArray = field(init=False)
    match: HistogramMatch | None = None
    imagery: SceneLayer | None = None


class SceneMosaic:
    def __init__(self, coverage: CoverageGrid, band_count: int, threads: int = 1) -> None:
        self._coverage, self._band_count, self._threads = coverage, band_count, threads
        self._scenes: list[_SceneState] = []
        self._added_count = 0

    def add_scenes(self, sources: Sequence[MosaicInput]) -> None:
        """Grade the cloud masks of `sources` and update the coverage. No imagery is read."""
        coverage = self._coverage
        indexed_sources = enumerate(sources, self._added_count)
        for scene in prefetch_map(self._grade_scene, indexed_sources, self._threads):
            clear, fringe_free, target = (
                coverage.crop(mask, scene.window)
                for mask in (coverage.clear_mask, coverage.fringe_free_mask, coverage.target_mask)
            )
            if (target & (scene.grades > 0) & ~fringe_free).any():
                clear |= scene.grades >= _FULLY_CLEAR
                fringe_free |= scene.grades == _FRINGE_FREE
                self._scenes.append(scene)
        self._added_count += len(sources)

    def build(
        self, reference: ByteArray | None = None, *, match_neighbours: bool = True
    ) -> MosaicResult:
        """Build the mosaic. `reference` has the bands of the coverage cells, with 0 for nodata.

        If `match_neighbours`, a scene outside the reference is matched to adjacent scenes.
        """
        scenes = self._assign_cells()
        if reference is not None:
            list(prefetch_map(partial(self._match_to_reference, reference), scenes, self._threads))
        if match_neighbours:
            self._match_to_neighbours(scenes)
        owned_layers = [
            self._mask_cells(scene, ~scene.owned_mask & ~scene.partial_mask)._replace(
                data_windows=self._find_data_windows(scene, scene.owned_mask)
            )
            for scene in scenes
        ]
        partial_layers = [
            self._get_imagery(s)._replace(data_windows=self._find_data_windows(s, s.partial_mask))
            for s in scenes
        ]
        all_layers = owned_layers + partial_layers
        numbers = [i % len(scenes) + 1 for i, layer in enumerate(all_layers) if layer.data_windows]
        layers = [layer for layer in all_layers if layer.data_windows]
        return MosaicResult(
            SceneComposite(layers, self._coverage.grid, self._band_count, scene_numbers=numbers),
            [window for layer in layers for window in layer.data_windows or ()],
            [scene.scene_index for scene in scenes],
            [scene.match or HistogramMatch() for scene in scenes],
        )

    def _assign_cells(self) -> list[_SceneState]:
        """Assign each cell to the first scene with the least fringe; return the scenes used.

        Where no scene is fully clear, each pixel comes from the first scene that has it.
        """
        coverage, owner = self._coverage, np.zeros(self._coverage.window.shape, np.uint16)
        min_depth = coverage.target_mask * np.uint8(255)
        for number, scene in enumerate(self._scenes, start=1):
            depth = coverage.crop(min_depth, scene.window)
            is_better = (scene.grades >= _FULLY_CLEAR) & (scene.fringe_depth < depth)
            np.copyto(depth, scene.fringe_depth, where=is_better)
            np.copyto(coverage.crop(owner, scene.window), number, where=is_better)
        for number, scene in enumerate(self._scenes, start=1):
            scene.owned_mask = coverage.crop(owner, scene.window) == number
            is_unassigned = coverage.crop(min_depth, scene.window) == 255
            scene.partial_mask = is_unassigned & (scene.grades > 0)
        return [
            scene for scene in self._scenes if scene.owned_mask.any() or scene.partial_mask.any()
        ]

    def _get_imagery(self, scene: _SceneState) -> SceneLayer:
        if scene.imagery is None:
            layer = scene.source.open_imagery(scene.match.curves if scene.match else None)
            scene.imagery = self._align_to_grid(layer, self._band_count)
        return scene.imagery

    def _mask_cells(self, scene: _SceneState, excluded_mask: BoolArray) -> SceneLayer:
        """Return the imagery of `scene` with the cells in `excluded_mask` set to nodata."""
        layer, cell_px = self._get_imagery(scene), self._coverage.cell_px

        def read_masked(window: PixelWindow) -> ByteArray:
            values = layer.read(window)
            cells = _to_outer_cells(window, cell_px).intersect(scene.window)
            if (
                cells.pixel_count
                and (excluded := excluded_mask[cells.to_slices(scene.window)]).any()
            ):
                pixel_window = _to_pixel_window(cells, cell_px)
                overlap = pixel_window.intersect(window)
                keep_mask = (~excluded).repeat(cell_px, 1).repeat(cell_px, 0)
                values[:, *overlap.to_slices(window)] *= keep_mask[overlap.to_slices(pixel_window)]
            return values

        return layer._replace(read=read_masked)

    def _align_to_grid(
        self, layer: SceneLayer, band_count: int, *, is_categorical: bool = False
    ) -> SceneLayer:
        grid = self._coverage.grid
        if (offset := grid.find_offset(layer.grid, layer.extent)) is not None:
            inverse_offset = -offset[0], -offset[1]
            return SceneLayer(
                grid, layer.extent.shift(*offset), lambda w: layer.read(w.shift(*inverse_offset))
            )
        extent = PixelWindow.from_bounds(
            grid.project_from_grid(layer.extent.polygon, layer.grid).bounds, _BLOCK_PX
        )
        warped = SceneComposite([layer], grid, band_count, is_categorical=is_categorical)
        return SceneLayer(grid, extent, lambda window: warped.read(window).bands)

    def _grade_scene(self, indexed_source: tuple[int, MosaicInput]) -> _SceneState:
        from scipy import ndimage

        coverage, cell_px = self._coverage, self._coverage.cell_px
        index, source = indexed_source
        layer = self._align_to_grid(source.cloud_mask, 1, is_categorical=True)
        extent = layer.extent
        window = _to_outer_cells(extent, cell_px).intersect(coverage.window)
        if not window.pixel_count:
            window = PixelWindow(*coverage.window[:2], *coverage.window[:2])
        clear_counts, obscured_counts = np.zeros((2, *window.shape), np.uint16)
        for part in window.iter_cells(_MASK_WINDOW_PX // cell_px):
            cells = part.intersect(window)
            if cells.pixel_count and coverage.crop(coverage.target_mask, cells).any():
                pixel_window = _to_pixel_window(cells, cell_px)
                overlap = pixel_window.intersect(extent)
                cloud_mask = np.zeros(pixel_window.shape, np.uint8)
                cloud_mask[overlap.to_slices(pixel_window)] = layer.read(overlap)[0]
                slices = cells.to_slices(window)
                clear_counts[slices] = sum_blocks(cloud_mask == CLEAR, cell_px, np.uint16)
                obscured_counts[slices] = sum_blocks(cloud_mask == OBSCURED, cell_px, np.uint16)
        local_obscured = ndimage.uniform_filter(obscured_counts, 2 * _FRINGE_CELLS + 1, np.float32)
        fringe_depth, is_clear = np.zeros(window.shape, np.uint8), clear_counts == cell_px**2
        for threshold in _FRINGE_THRESHOLDS:
            fringe_depth += local_obscured > threshold * cell_px**2
        grades = (clear_counts > 0).astype(np.uint8) + is_clear + (is_clear & (fringe_depth == 0))
        used_window = extent.intersect(_to_pixel_window(window, cell_px))
        local_window = used_window.shift(-extent.left, -extent.top)
        local_blocks = local_window.iter_cells(_BLOCK_PX) if used_window.pixel_count else ()
        blocks = [block.shift(*extent[:2]).intersect(used_window) for block in local_blocks]
        return _SceneState(index, source, blocks, window, grades, fringe_depth)

    def _find_data_windows(self, scene: _SceneState, mask: BoolArray) -> tuple[PixelWindow, ...]:
        """Return the horizontal runs of the blocks of `scene` that intersect `mask`."""
        runs: list[PixelWindow] = []
        for block in scene.blocks:
            cells = _to_outer_cells(block, self._coverage.cell_px).pad(1).intersect(scene.window)
            if mask[cells.to_slices(scene.window)].any():
                is_adjacent = runs and (runs[-1].top, runs[-1].right) == (block.top, block.left)
                runs.append(block._replace(left=runs.pop().left) if is_adjacent else block)
        return tuple(runs)

    def _match_to_reference(self, reference: ByteArray, scene: _SceneState) -> None:
        coverage = self._coverage
        has_target = coverage.crop(reference[0], scene.window) > 0
        scene.match = self._fit_match(
            scene,
            has_target,
            "reference",
            lambda cells: decode_reflectance(coverage.crop(reference, cells)),
        )

    def _match_to_neighbours(self, scenes: list[_SceneState]) -> None:
        """Match the remaining scenes greedily, by largest overlap with those already matched."""
        coverage, matched_scenes = self._coverage, list[_SceneState]()
        matched_mask = np.zeros(coverage.window.shape, bool)

        def count_overlap(scene: _SceneState) -> int:
            is_matched = coverage.crop(matched_mask, scene.window)
            return int(np.count_nonzero((scene.grades >= _FULLY_CLEAR) & is_matched))

        def mark_matched(scene: _SceneState) -> None:
            coverage.crop(matched_mask, scene.window)[:] |= scene.grades >= _FULLY_CLEAR
            matched_scenes.append(scene)

        pending = [scene for scene in scenes if scene.match is None]
        for scene in scenes if pending else ():
            if scene.match:
                mark_matched(scene)
        while pending:
            scene = pending.pop(int(np.argmax(list(map(count_overlap, pending)))))
            neighbours = [
                other
                for other in matched_scenes
                if other.window.intersect(scene.window).pixel_count
            ]
            layers = [self._mask_cells(other, ~other.owned_mask) for other in neighbours]
            layers += map(self._get_imagery, neighbours)
            composite = SceneComposite(layers, coverage.grid, self._band_count)
            read_means = self._make_mean_reader(
                lambda window, composite=composite: composite.read(window).bands  # type: ignore[misc]
            )
            scene.match = self._fit_match(
                scene, coverage.crop(matched_mask, scene.window), "scenes", read_means
            )
            mark_matched(scene)

    def _make_mean_reader(
        self, read: Callable[[PixelWindow], ByteArray]
    ) -> Callable[[PixelWindow], NDArray[Any]]:
        """Return a reader of mean reflectance per cell, which is 0 if any pixel is unobserved."""
        cell_px = self._coverage.cell_px

        def read_means(cells: PixelWindow) -> NDArray[Any]:
            values = read(_to_pixel_window(cells, cell_px))
            is_observed = sum_blocks(values[0] > 0, cell_px, np.uint16) == cell_px**2
            sums = sum_blocks(decode_reflectance(values), cell_px, np.float32)
            return np.asarray(sums * is_observed / cell_px**2)

        return read_means

    def _fit_match(
        self,
        scene: _SceneState,
        has_target: BoolArray,
        target_type: Literal["reference", "scenes"],
        read_target: Callable[[PixelWindow], NDArray[Any]],
    ) -> HistogramMatch | None:
        """Fit curves on a sample of blocks shared with the target; None if cells are too few."""
        from scipy import ndimage

        common_mask = (scene.grades >= _FULLY_CLEAR) & has_target
        # Haze varies across a scene, so prefer the cells where it is used and their vicinity.
        local_mask = common_mask & ndimage.maximum_filter(scene.owned_mask, 2 * _FRINGE_CELLS + 1)
        if np.count_nonzero(local_mask) >= _MIN_LOCAL_MATCH_CELLS:
            common_mask = local_mask
        block_cells = [_to_inner_cells(block, self._coverage.cell_px) for block in scene.blocks]
        block_masks = [common_mask[cells.to_slices(scene.window)] for cells in block_cells]
        counts = np.array([np.count_nonzero(mask) for mask in block_masks])
        if counts.sum() < MIN_MATCH_CELLS:
            return None
        # Sample blocks in proportion to their number of common cells.
        positions = (np.arange(_SAMPLE_BLOCKS) + 0.5) * counts.sum() / _SAMPLE_BLOCKS
        block_indices = np.flatnonzero(counts)
        if len(block_indices) > _SAMPLE_BLOCKS:
            block_indices = np.unique(counts.cumsum().searchsorted(positions))
        unmatched_layer = self._align_to_grid(scene.source.open_imagery(None), self._band_count)
        read_scene, pairs = self._make_mean_reader(unmatched_layer.read), []
        for index in block_indices:
            pair = np.stack([read_scene(block_cells[index]), read_target(block_cells[index])])
            pairs.append(pair[..., block_masks[index] & (pair[:, 0] > 0).all(0)])
        scene_values, target_values = np.concatenate(pairs, axis=-1)
        if scene_values.shape[1] < MIN_MATCH_CELLS:
            return None
        curves = tuple(map(fit_curve, scene_values, target_values, strict=True))
        return HistogramMatch(target_type, scene_values.shape[1], curves)


def _to_pixel_window(cells: PixelWindow, cell_px: int) -> PixelWindow:
    return PixelWindow(*(edge * cell_px for edge in cells))


def _to_outer_cells(pixel_window: PixelWindow, cell_px: int) -> PixelWindow:
    aligned_window = PixelWindow.from_bounds(pixel_window, cell_px)
    return PixelWindow(*(edge // cell_px for edge in aligned_window))


def _to_inner_cells(pixel_window: PixelWindow, cell_px: int) -> PixelWindow:
    left, top = (-(-edge // cell_px) for edge in pixel_window[:2])
    right, bottom = (edge // cell_px for edge in pixel_window[2:])
    return PixelWindow(left, top, max(right, left), max(bottom, top))
