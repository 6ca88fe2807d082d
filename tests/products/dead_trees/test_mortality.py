import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Proj, Transformer

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.cells import CellBinner, bin_observed_area, compute_utm_area_factor
from treecensus.geo.zonal.class_sums import concat_with_defaults
from treecensus.products.dead_trees.mortality import (
    CELL_SIZES_M,
    CROWN_DTYPE,
    compute_mortality_maps,
)
from treecensus.products.dead_trees.tables import KEY_DEFAULTS, SUM_COLUMNS, MortalityTableBuilder


@pytest.mark.parametrize("cell_m", CELL_SIZES_M)
def test_observed_area_bins_pixels_by_centre(cell_m):
    window = PixelWindow(500_000, -6_900_000, 500_700, -6_899_400)
    mask = np.random.default_rng(0).random(window.shape) < 0.7
    cells = bin_observed_area(
        mask, window, PixelGrid.from_origin("EPSG:26911", 0.6), "EPSG:5070", (cell_m,)
    )
    rows, columns = np.nonzero(mask)
    centres = (columns + window.left + 0.5) * 0.6, (rows + window.top + 0.5) * -0.6
    x, y = Transformer.from_crs(26911, 5070, always_xy=True).transform(*centres)
    lonlat = Transformer.from_crs(5070, 4326, always_xy=True).transform(x[0], y[0])
    pixel_m2 = 0.36 / Proj(26911).get_factors(*lonlat).areal_scale
    expected = (
        pd.DataFrame({"column": x // cell_m, "row": -y // cell_m}).astype(int).value_counts()
        * pixel_m2
    )
    area_m2 = pd.DataFrame(cells).set_index(["column", "row"])["area_m2"]
    assert area_m2.sum() == pytest.approx(mask.sum() * pixel_m2, rel=2e-5)
    assert area_m2.sub(expected, fill_value=0).abs().max() < 3


@given(st.integers(0, 1900), st.integers(0, 1900), st.integers(1, 119), st.integers(0, 99))
def test_pixel_cell_is_independent_of_window(left, top, split_px, seed):
    mask, grid = (
        np.random.default_rng(seed).random((90, 120)) < 0.5,
        PixelGrid.from_origin("EPSG:32611", 1),
    )
    full_window = PixelWindow(0, 0, 120, 90).shift(2048 * 150 + left, -2048 * 2000 + top)
    binner = CellBinner(full_window, grid, "EPSG:5070")
    counts = binner.sum_values(mask)
    for window in (
        full_window._replace(right=full_window.left + split_px),
        full_window._replace(left=full_window.left + split_px),
    ):
        part_binner = CellBinner(window, grid, "EPSG:5070")
        counts[part_binner.cell_window.to_slices(binner.cell_window)] -= part_binner.sum_values(
            mask[window.to_slices(full_window)]
        )
    assert not counts.any()


@pytest.mark.parametrize("lonlat", [(-112.5, 0), (-117, 35), (-121, -60)])
def test_utm_area_factor_matches_proj(lonlat):
    scale = Proj(32611).get_factors(*lonlat).areal_scale
    assert compute_utm_area_factor("EPSG:32611", *np.array(lonlat)) == pytest.approx(
        1 / scale, rel=5e-5
    )


def test_mortality_maps_match_pandas_groupby():
    rng = np.random.default_rng(1)
    limits = {"x": (-600, 600), "y": (0, 900), "area_m2": (4, 60), "eccentricity": (0, 1)}
    table = pd.DataFrame({name: rng.uniform(*pair, 400) for name, pair in limits.items()})
    table = table.assign(brown=rng.random(400) < 0.3, geodesic_m2=table.area_m2)
    crowns = np.zeros(400, CROWN_DTYPE)
    for name, values in table.assign(column=table.x // 10, row=-table.y // 10).items():
        if name in CROWN_DTYPE.names:
            crowns[name] = values
    maps = {}
    for cell_m in CELL_SIZES_M:
        window = PixelWindow.from_bounds(np.array([-700, -900, 600, 0]) / cell_m)
        sums = {"observed_m2": np.full(window.shape, 8000.0 * (cell_m == 100))}
        index = pd.MultiIndex.from_product([range(*window[::2]), range(*window[1::2])])
        for name, values in compute_mortality_maps(crowns, window, cell_m, sums, 0.5).items():
            maps[f"{name}-{cell_m}m"] = pd.Series(values.T.ravel(), index).dropna()

    def group_by_cell(table, size):
        return table.groupby([(table.x // size).astype(int), (-table.y // size).astype(int)])

    hectares = group_by_cell(table, 100)
    counts = hectares.size().reindex(maps["observed-area-100m"].index, fill_value=0)
    expected = {
        "count-30m": group_by_cell(table, 30).size(),
        "count-240m": group_by_cell(table, 240).size(),
        "count-100m": counts,
        "count-corrected-100m": counts + 0.5 * 0.8,
        "dead-canopy-pct-100m": hectares.area_m2.sum().reindex(counts.index, fill_value=0) / 80,
        "median-crown-area-100m": hectares.area_m2.median(),
        "brown-pct-100m": (100 * hectares.brown.mean())[hectares.brown.sum() != 1],
        "median-eccentricity-500m": group_by_cell(
            table[table.area_m2 > 18], 500
        ).eccentricity.median(),
    }
    assert len(counts) == 13 * 9
    for name, values in expected.items():
        assert maps[name].to_dict() == pytest.approx(values.to_dict(), rel=1e-6), name


def test_corrected_mortality_uses_only_live_tree_map_coverage():
    """30 dead and 800 live trees on 4 mapped ha, 5 dead on 6 unmapped ha; ME is 0.5 per ha."""
    sums = {"live": [0, -1], "observed_m2": [4e4, 6e4], "live_trees": [800.0, 0]}
    rows = concat_with_defaults(
        [pd.DataFrame(sums | {"dead_trees": [30.0, 5]})],
        KEY_DEFAULTS | dict.fromkeys(SUM_COLUMNS, 0.0),
    )
    row = MortalityTableBuilder(rows, None, 0.5, has_live_map=True).build_zone_table().iloc[0]
    assert (row.dead_trees, row.dead_trees_corrected, row.live_map_ha) == (35, 40, 4)
    assert (row.mortality_pct, row.mortality_corrected_pct) == (3.75, 4)
