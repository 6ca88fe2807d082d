import datetime as dt

import numpy as np
import pytest
import shapely
from pyhdf.SD import SD, SDC
from rasterio.transform import Affine

import treecensus
from testkit.imagery import write_scene
from treecensus.errors import InputError
from treecensus.geo.grid.tiles import Tile
from treecensus.pipeline.plan import Run
from treecensus.sources.ancillary.phenology import compute_phenology_windows

TILE = Tile(10, 15)
# The MODIS tile h19v07, at a twentieth of its size.
SIDE_PX, EDGE_M, FILL_VALUE = 120, 1111950.5197665, 32767
TRANSFORM = Affine(EDGE_M / SIDE_PX, 0, EDGE_M, 0, -EDGE_M / SIDE_PX, 2 * EDGE_M)
SINUSOIDAL = "+proj=sinu +R=6371007.181 +units=m"
LAYERS = ("Senescence", "MidGreendown", "Dormancy", "EVI_Amplitude")
AUTUMN = ("2019-09-20", "2019-10-25", "2019-12-05", 3000)


def make_cycle_layers(*seasons):
    """Build a (layer, row, column, cycle) array from (cycle, columns, dates and amplitude)."""
    layers = np.full((4, SIDE_PX, SIDE_PX, 2), FILL_VALUE, np.int16)
    for cycle, columns, (*dates, amplitude) in seasons:
        values = [*np.array(dates, "datetime64[D]").astype(int), amplitude]
        layers[:, :, columns, cycle] = np.array(values)[:, None, None]
    return layers


def write_hdf(directory, layers):
    directory.mkdir(exist_ok=True)
    file = SD(
        str(directory / "MCD12Q2.A2019001.h19v07.061.2022132030124.hdf"), SDC.WRITE | SDC.CREATE
    )
    file.attr("StructMetadata.0").set(
        SDC.CHAR,
        f'GROUP=GRID_1\n\t\tGridName="MCD12Q2"\n\t\tXDim={SIDE_PX}\n\t\tYDim={SIDE_PX}\n'
        f"\t\tUpperLeftPointMtrs=({EDGE_M:f},{2 * EDGE_M:f})\n"
        f"\t\tLowerRightMtrs=({2 * EDGE_M:f},{EDGE_M:f})\n\t\tProjection=GCTP_SNSOID\n",
    )
    for name, values in zip((*LAYERS, "Greenup"), (*layers, layers[0] - 99), strict=True):
        dataset = file.create(name, SDC.INT16, values.shape)
        dataset[:] = values
        dataset.endaccess()
    file.end()


def write_named_bands(directory, layers):
    names = [f"{layer}_{cycle}" for layer in LAYERS for cycle in (1, 2)]
    bands = layers.transpose(0, 3, 1, 2).reshape(8, SIDE_PX, SIDE_PX)
    write_scene(directory / "export.tif", bands, TRANSFORM, SINUSOIDAL, names)


def write_file_per_layer(directory, layers):
    for name, values in zip(LAYERS, layers, strict=True):
        write_scene(
            directory / f"{name.upper()}.TIF", values.transpose(2, 0, 1), TRANSFORM, SINUSOIDAL
        )


def write_file_per_cycle(directory, layers):
    for name, values in zip(LAYERS, layers, strict=True):
        for cycle in (0, 1):
            path = directory / f"MCD12Q2.061_{name}_{cycle}_doy2019001_aid0001.tif"
            band = np.where(values[..., cycle] == FILL_VALUE, np.nan, values[..., cycle])
            write_scene(path, band[None], TRANSFORM, SINUSOIDAL)


def compute_window(tmp_path, layers, codes=(4,), writer=write_hdf, year=2019):
    writer(tmp_path / "modis", layers)
    forest = np.resize(np.array(codes, np.uint8), (1, 201, 201))
    path = write_scene(
        tmp_path / "f.tif", forest, Affine(0.01, 0, 14.5, 0, -0.01, 11.5), "EPSG:4326"
    )
    return str(
        compute_phenology_windows({TILE: TILE.polygon}, year, str(tmp_path / "modis"), str(path))[
            TILE
        ]
    )


ALL_COLUMNS, EVERY_THIRD_COLUMN, OTHER_COLUMNS = (
    slice(None),
    slice(None, None, 3),
    np.arange(SIDE_PX) % 3 > 0,
)
SPRING = ("2019-04-10", "2019-05-10", "2019-06-01", 1000)


@pytest.mark.parametrize(
    "writer", [write_hdf, write_named_bands, write_file_per_layer, write_file_per_cycle]
)
@pytest.mark.parametrize("dominant_cycle", [0, 1])
def test_highest_amplitude_cycle_is_selected_in_any_format(tmp_path, writer, dominant_cycle):
    layers = make_cycle_layers(
        (0, ALL_COLUMNS, (*SPRING[:3], 5000 - 4000 * dominant_cycle)), (1, ALL_COLUMNS, AUTUMN)
    )
    expected = ["2019-04-10/2019-05-10", "2019-09-20/2019-10-25"][dominant_cycle]
    assert compute_window(tmp_path, layers, writer=writer) == expected


@pytest.mark.parametrize(
    ("codes", "is_deciduous"),
    [((3, 4, 2, 0, 0, 255), True), ((2, 2, 4, 5), False), ((114, 124, 20), True), ((0,), False)],
)
def test_leaf_type_determines_date_window(tmp_path, codes, is_deciduous):
    expected = "2019-09-20/2019-10-25" if is_deciduous else "2019-10-25/2019-12-05"
    assert compute_window(tmp_path, make_cycle_layers((0, ALL_COLUMNS, AUTUMN)), codes) == expected


WINTER = ("2019-12-15", "2020-01-20", "2020-03-01", 3000)


@pytest.mark.parametrize(
    ("seasons", "expected"),
    [
        ([(0, ALL_COLUMNS, WINTER)], "2019-12-15/2020-01-20"),
        # One season that MODIS assigns to two years, because its peak is near New Year.
        (
            [
                (0, OTHER_COLUMNS, ("2020-01-20", "2020-02-25", "2020-04-01", 3000)),
                (0, EVERY_THIRD_COLUMN, ("2019-01-20", "2019-02-25", "2019-04-01", 3000)),
            ],
            "2019-01-20/2019-02-25",
        ),
        ([(0, EVERY_THIRD_COLUMN, SPRING), (0, OTHER_COLUMNS, AUTUMN)], "2019-09-20/2019-10-25"),
        (
            [(0, ALL_COLUMNS, ("2019-10-20", "2019-10-22", "2019-12-01", 9))],
            "2019-10-09/2019-10-22",
        ),
        ([], "2019-01-01/2019-12-31"),
        ([(0, slice(None, 58), AUTUMN)], "2019-01-01/2019-12-31"),
    ],
    ids=["new year", "two years", "two regions", "brief", "no cycle", "an oasis"],
)
def test_date_window_handles_season_edge_cases(tmp_path, seasons, expected):
    assert compute_window(tmp_path, make_cycle_layers(*seasons)) == expected


def test_phenology_of_another_year_is_shifted_to_run_year(tmp_path):
    assert (
        compute_window(tmp_path, make_cycle_layers((0, ALL_COLUMNS, AUTUMN)), year=2023)
        == "2023-09-20/2023-10-25"
    )


def test_invalid_phenology_files_raise_specific_errors(tmp_path):
    with pytest.raises(InputError, match="not days of the year"):
        compute_window(tmp_path, make_cycle_layers((0, ALL_COLUMNS, AUTUMN)) % 365)
    (hdf,) = (tmp_path / "modis").iterdir()
    with pytest.raises(InputError, match="does not cover 1 of the tiles, such as N40E015"):
        compute_phenology_windows({Tile(40, 15): shapely.box(15, 40, 16, 41)}, 2019, str(hdf), None)
    with pytest.raises(InputError, match="is missing MCD12Q2's Senescence"):
        compute_phenology_windows({TILE: TILE.polygon}, 2019, str(tmp_path / "f.tif"), None)
    hdf.write_bytes(hdf.read_bytes()[:9000])
    with pytest.raises(InputError, match="not a valid MCD12Q2"):
        compute_phenology_windows({TILE: TILE.polygon}, 2019, str(hdf), None)


def test_plan_assigns_date_window_and_allowance_per_tile(tmp_path):
    layers = make_cycle_layers((0, ALL_COLUMNS, AUTUMN))
    layers[:, :108] = make_cycle_layers((0, ALL_COLUMNS, WINTER))[:, :108]  # north of 11°
    write_hdf(tmp_path / "modis", layers)
    treecensus.plan(
        "tree-cover", imagery="planet", aoi="15,10,16,11.5", year=2019, budget_km2=30_000,
        phenology=tmp_path / "modis", landcover="none", until="mosaic",
        store=tmp_path / "s", name="a", estimate=False,
    )  # fmt: skip
    run = Run.open(str(tmp_path / "s"), "a")
    south, north = map(run.read_tile_plan, run.plan.tiles)
    assert (south.window.last, north.window.last) == (dt.date(2019, 10, 25), dt.date(2020, 1, 20))
    assert 29_999 < south.allowance_km2 + north.allowance_km2 <= 30_000
    assert south.allowance_km2 == pytest.approx(2 * north.allowance_km2, rel=0.02)
    assert 1.1 < run.plan.order_km2 / run.plan.imagery_km2 < 1.25
