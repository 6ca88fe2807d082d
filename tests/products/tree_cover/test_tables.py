"""Tables of a synthetic savanna over four tiles, compared with untiled sums of its pixels."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from pyproj import Proj
from rasterio.transform import Affine
from scipy import stats
from skimage.measure import label

import treecensus
from testkit.imagery import write_scene, write_split_scene
from testkit.planted import (
    assert_series_equal,
    compute_pixel_centres,
    make_transform_around,
    read_exported_table,
    run_with_stub_mask,
    transform_point,
    write_features,
)
from testkit.results import read_exported_grid

# Four analysis blocks meet at the CRS origin, which lies inside the scene.
UTM, EQUAL_AREA_CRS = "EPSG:32636", "+proj=laea +lat_0=11.998 +lon_0=31.0042 +datum=WGS84"
SHAPE = 900, 1200
TRANSFORM = make_transform_around(31, 12, UTM, SHAPE, 1)
# Origin of the ancillary maps in the equal-area CRS. They are 1.8 km square.
WEST, NORTH = (
    round(edge / 300) * 300 + step
    for edge, step in zip(transform_point(31, 12, 4326, EQUAL_AREA_CRS), (-900, 900), strict=True)
)
ZONES = {
    "West": shapely.box(30.9, 11.9, 31.0017, 12.1),
    "Park": shapely.Point(31, 12.001).buffer(0.0015),
    "=Farm": shapely.Polygon([(31.002, 11.99), (31.01, 11.99), (31.003, 12.003)]),
    "Away": shapely.box(40, 0, 41, 1),
}
REGIONS = {"West": "w", "Park": "w", "=Farm": "e", "Away": "e"}
HANSEN_TRANSFORM = Affine(0.00025, 0, 30.997, 0, -0.00025, 12.01)
HA_TOLERANCE = {"abs": 0.02}


def make_grid_transform(cell_m):
    return Affine(cell_m, 0, WEST, 0, -cell_m, NORTH)


def compute_rainfall_mm(longitude):
    return 603 + 20_000 * (longitude - 31)


def remove_small_patches(mask):
    labels = label(mask, connectivity=1)
    return mask & (np.bincount(labels.ravel())[labels] * 900 > 5000)


@pytest.fixture(scope="module")
def savanna_run(tmp_path_factory):
    """The run's status, the expected attributes of each observed pixel, and the FAO classes."""
    directory, rng = tmp_path_factory.mktemp("savanna"), np.random.default_rng(4)
    lon, lat = transform_point(*compute_pixel_centres(TRANSFORM, SHAPE), UTM, 4326)
    x, y = transform_point(lon, lat, 4326, EQUAL_AREA_CRS)
    east_m, south_m = x - WEST, NORTH - y
    cell = (south_m // 30).astype(int), (east_m // 30).astype(int)
    # A square of trees at the centre of each cell covers 0, 3, 7, 16 or 54 % of it.
    side_m = rng.choice([0, 5, 8, 12, 22], (60, 60), p=[0.15, 0.1, 0.3, 0.2, 0.25])
    mask = (np.maximum(abs(east_m % 30 - 15), abs(south_m % 30 - 15)) < side_m[cell] / 2).astype(
        "u1"
    )
    pixel_counts = np.bincount(
        np.ravel_multi_index(cell, (60, 60)).ravel(), minlength=3600
    ).reshape(60, 60)
    is_observed = (pixel_counts > 890) & (rng.random((60, 60)) > 0.03)
    mask[~is_observed[cell]] = 255

    heights = rng.choice(np.uint8([3, 7, 30, 103]), (60, 60))
    landcover = rng.choice(np.uint8([0, 20, 40, 40]), (90, 90)).repeat(2, 0).repeat(2, 1)
    other_cover = rng.choice(np.uint8([0, 51, 200]), (18, 18))
    hansen = {
        "treecover2000": rng.choice(np.uint8([0, 20, 80]), (80, 60)),
        "lossyear": rng.choice(np.uint8([0, 0, 20, 21]), (80, 60)),
        "gain": rng.choice(np.uint8([0, 0, 1]), (80, 60)),
    }
    for name, values in hansen.items():
        write_scene(
            directory / f"hansen/Hansen_{name}_20N_030E.tif",
            values[None],
            HANSEN_TRANSFORM,
            "EPSG:4326",
        )
    rainfall_transform = Affine(0.005, 0, 30.98, 0, -0.005, 12.02)
    monthly_mm = (
        compute_rainfall_mm(compute_pixel_centres(rainfall_transform, (8, 8))[0]).astype("f4")[None]
        / 12
    )
    for month in range(1, 13):
        for year, factor in ((2001, 0.9), (2002, 1.1)):
            write_scene(
                directory / f"rain/chirps-v2.0.{year}.{month:02}.tif",
                monthly_mm * factor,
                rainfall_transform,
                4326,
            )
    (directory / "fao.csv").write_text(
        "FRA 2020\n\nCountry;Forest (1000 ha);Other wooded land (1000 ha)\nWEST;0,05;\nAway;7;1,5\n"
    )
    analysis = {
        "canopy_height": write_scene(
            directory / "height.tif", heights[None], make_grid_transform(30), EQUAL_AREA_CRS
        ),
        "landcover": write_split_scene(
            directory / "land", landcover[None], make_grid_transform(10), EQUAL_AREA_CRS, [91], [77]
        ),
        "other_cover": write_scene(
            directory / "modis.tif", other_cover[None], make_grid_transform(100), EQUAL_AREA_CRS
        ),
        "rainfall": directory / "rain",
        "hansen": directory / "hansen",
        "reported": directory / "fao.csv",
        "region_field": "region",
        "sample_cells": 40,
    }
    columns = {"name": list(ZONES), "region": list(REGIONS.values())}
    zones = write_features(directory / "zones.gpkg", ZONES.values(), 4326, **columns)
    status = run_with_stub_mask(
        directory,
        mask,
        TRANSFORM,
        UTM,
        zones=zones,
        analysis=analysis,
        equal_area_crs=EQUAL_AREA_CRS,
    )

    forest = remove_small_patches(is_observed & (side_m >= 12))
    fao = np.where(
        is_observed, 2 * forest + remove_small_patches(is_observed & (side_m >= 8) & ~forest), 255
    )
    cell_lon, cell_lat = transform_point(
        *compute_pixel_centres(make_grid_transform(30), (60, 60)), EQUAL_AREA_CRS, 4326
    )
    indices = np.array(rasterio.transform.rowcol(HANSEN_TRANSFORM, cell_lon, cell_lat)).reshape(
        2, 60, 60
    )
    cover, loss, gain = (
        values[indices[0].clip(0, 79), indices[1].clip(0, 59)] for values in hansen.values()
    )
    hansen_pct = np.where(loss == 20, 0, np.where(gain, np.maximum(cover, 50), cover))
    zone = np.full(SHAPE, "outside zones", object)
    for name in ("West", "=Farm", "Park"):
        zone[shapely.contains_xy(ZONES[name], lon, lat)] = name.replace("=", "'=")
    labels = label(mask == 1, connectivity=2)
    sizes = np.bincount(labels.ravel())[labels]
    pixel_ha = 1e-4 / Proj(UTM).get_factors(31, 12).areal_scale
    class_names = {
        0: "under 10 %",
        5: "under 10 %",
        8: "under 10 %",
        12: "10 to 25 %",
        22: "forest",
    }
    height_names = {3: "under 5 m", 7: "5 to 10 m", 30: "20 m and over", 103: "not covered"}
    hectare = (south_m // 100).astype(int), (east_m // 100).astype(int)
    attributes = {
        "zone": zone,
        "observed_ha": np.full(SHAPE, pixel_ha),
        "tree_cover_ha": (mask == 1) * pixel_ha,
        "trees": (mask == 1) * np.maximum(sizes / 200, 1) / sizes,
        "cover_class": np.vectorize(class_names.get)(side_m)[cell],
        "height_class": np.where(side_m == 22, np.vectorize(height_names.get)(heights), "")[cell],
        "fao": fao[cell],
        "mm": compute_rainfall_mm(cell_lon)[cell],
        "hansen_cover_ha": np.where(indices[1] < 0, np.nan, hansen_pct)[cell] * pixel_ha / 100,
        "land": landcover[(south_m // 10).astype(int), (east_m // 10).astype(int)],
        "hectare": hectare[0] * 18 + hectare[1],
        "hectare_mm": compute_rainfall_mm(
            transform_point(
                *compute_pixel_centres(make_grid_transform(100), (18, 18)), EQUAL_AREA_CRS, 4326
            )[0]
        )[hectare],
        "other": other_cover[hectare],
    }
    truth = pd.DataFrame({name: values[mask < 255] for name, values in attributes.items()})
    text_columns = ["zone", "cover_class", "height_class"]
    return status, truth.astype(dict.fromkeys(text_columns, "category")), fao


def sum_by_zone(truth, *keys, column):
    """Sum `column` by `keys`, for the whole area and per zone."""
    totals = truth.groupby([np.full(len(truth), "all"), *keys])[column].sum()
    return pd.concat([totals, truth.groupby(["zone", *keys])[column].sum()])


def test_zone_rows_sum_to_run_totals(savanna_run):
    status, truth, _ = savanna_run
    table = read_exported_table(status, "zones", "zone")
    assert len(status.tiles) == 4
    assert list(table.index) == ["all", "'=Farm", "Away", "Park", "West", "outside zones"]
    assert table.loc["Away"].dropna().index.tolist() == ["zone_ha", "observed_ha"]
    table = table.drop("Away")
    for column in ("observed_ha", "tree_cover_ha"):
        assert_series_equal(table[column], sum_by_zone(truth, column=column), abs=1e-3)
        assert table[column][1:].sum() == pytest.approx(status.totals[column], abs=3e-4)
    non_forest_ha = sum_by_zone(truth[truth.cover_class != "forest"], column="tree_cover_ha")
    assert_series_equal(
        table.outside_forest_pct, 100 * non_forest_ha / table.tree_cover_ha, abs=0.02
    )
    assert table.observed_ha["Park"] < table.zone_ha["Park"]


def test_cover_and_height_classes_match_pixel_sums(savanna_run):
    status, truth, _ = savanna_run
    keys = "cover_class", "height_class"
    table = read_exported_table(status, "cover-classes").fillna("").set_index(["zone", *keys])
    for column in ("observed_ha", "tree_cover_ha"):
        assert_series_equal(table[column], sum_by_zone(truth, *keys, column=column), **HA_TOLERANCE)
    assert table.share_pct["all"].sum() == pytest.approx(100, abs=1e-3)
    classes, areas = (
        read_exported_grid(status, f"{name}-30m")[0] for name in ("cover-class", "observed-area")
    )
    codes = np.unique(classes.compressed())
    assert codes.tolist() == [1, 2, 3, 4, 5, 7]
    assert [areas[classes == code].sum() / 1e4 for code in codes] == pytest.approx(
        table.observed_ha["all"].tolist(), abs=1e-4
    )


def test_fao_minimum_patch_size_applies_across_tile_borders(savanna_run):
    status, truth, fao = savanna_run
    classes, transform, _ = read_exported_grid(status, "fao-class-30m")
    top, left = round((NORTH - transform.f) / 30), round((transform.c - WEST) / 30)
    # A pixel within a millimetre of a cell's edge may fall on either side.
    classes[read_exported_grid(status, "observed-area-30m")[0] < 5] = 255
    assert (classes.filled(255) == fao[top:, left:][: classes.shape[0], : classes.shape[1]]).all()
    # Some forest patches would be below the minimum size if split at the tile borders.
    lon, lat = transform_point(
        *compute_pixel_centres(make_grid_transform(30), (60, 60)), EQUAL_AREA_CRS, 4326
    )
    quadrants = [
        (fao == 2) & ((lon > 31) == is_east) & ((lat > 12) == is_north)
        for is_east in (0, 1)
        for is_north in (0, 1)
    ]
    assert (
        sum(remove_small_patches(quadrant).sum() for quadrant in quadrants) < (fao == 2).sum() - 5
    )

    table = read_exported_table(status, "fao", "zone")
    for code, column in enumerate(["other_land_ha", "other_wooded_ha", "forest_ha"]):
        class_rows = truth.assign(own=truth.observed_ha * (truth.fao == code))
        assert_series_equal(
            table[column].dropna(), sum_by_zone(class_rows, column="own"), **HA_TOLERANCE
        )
    assert table.reported_forest_ha.dropna().to_dict() == {"West": 50, "Away": 7000}
    assert table.reported_other_wooded_ha.dropna().to_dict() == {"Away": 1500}


def test_rainfall_land_cover_and_hansen_tables_match_pixel_sums(savanna_run):
    status, truth, _ = savanna_run
    rainfall_zones = np.where(truth.mm >= 600, "600 to 1200 mm", "300 to 600 mm")
    table = read_exported_table(status, "rainfall-zones", "zone", "rainfall_zone")
    assert_series_equal(
        table.tree_cover_ha,
        sum_by_zone(truth, rainfall_zones, column="tree_cover_ha"),
        **HA_TOLERANCE,
    )
    bin_areas = (
        read_exported_table(status, "rainfall").groupby("rainfall_from_mm").observed_ha.sum()
    )
    assert_series_equal(
        bin_areas, truth.groupby(truth.mm // 50 * 50).observed_ha.sum(), **HA_TOLERANCE
    )

    names = truth.land.map({0: "not covered", 20: "shrubland", 40: "cropland"})
    table = read_exported_table(
        status, "land-cover", "rainfall_zone", "zone", "land_cover"
    ).tree_cover_ha
    assert_series_equal(
        table["all"], sum_by_zone(truth, names, column="tree_cover_ha"), **HA_TOLERANCE
    )
    wet_rows = truth[truth.mm >= 600]
    assert_series_equal(
        table["600 to 1200 mm"],
        sum_by_zone(wet_rows, names, column="tree_cover_ha"),
        **HA_TOLERANCE,
    )

    table = read_exported_table(status, "hansen", "rainfall_zone", "zone", "cover_class").loc["all"]
    classes = truth.cover_class.astype(str).where(truth.hansen_cover_ha.notna(), "not covered")
    assert_series_equal(
        table.observed_ha, sum_by_zone(truth, classes, column="observed_ha"), **HA_TOLERANCE
    )
    assert_series_equal(
        table.hansen_cover_ha.fillna(0),
        sum_by_zone(truth, classes, column="hansen_cover_ha"),
        **HA_TOLERANCE,
    )
    assert np.isnan(table.hansen_cover_ha["all", "not covered"])


def test_cropland_tree_counts_and_intervals_match_pixel_sums(savanna_run):
    status, truth, _ = savanna_run
    table, crops = (
        read_exported_table(status, "cropland", "region", "rainfall_zone"),
        truth[truth.land == 40],
    )
    west_crops = crops[crops.zone.isin(["West", "Park"]) & (crops.hectare_mm // 50 == 11)]
    for key, pixels in {("all", "all"): crops, ("w", "550 to 600 mm"): west_crops}.items():
        row, cells = table.loc[key], pixels.groupby("hectare")[["trees", "observed_ha"]].sum()
        density = cells.trees.sum() / cells.observed_ha.sum()
        residuals = cells.trees - density * cells.observed_ha
        margin = (
            stats.t.ppf(0.975, len(cells) - 1) * stats.sem(residuals) / cells.observed_ha.mean()
        )
        assert row.cells == pytest.approx(len(cells), abs=2)
        assert row.trees == pytest.approx(cells.trees.sum(), rel=3e-3)
        assert row.trees_per_ha == pytest.approx(density, rel=3e-3)
        assert row.trees_per_ha_high - row.trees_per_ha == pytest.approx(margin, rel=0.02)
        assert row.tree_cover_ha == pytest.approx(pixels.tree_cover_ha.sum(), **HA_TOLERANCE)
    assert table.observed_ha["not covered", "all"] == pytest.approx(
        truth.observed_ha[truth.land == 0].sum(), **HA_TOLERANCE
    )
    regions = table.xs("all", level=1).trees
    assert regions.drop("all").sum() == pytest.approx(regions["all"])


def test_cover_sample_and_density_match_hectare_sums(savanna_run):
    status, truth, _ = savanna_run
    aggregations = {
        "observed_ha": "sum",
        "tree_cover_ha": "sum",
        "hectare_mm": "first",
        "other": "first",
    }
    hectares, sample = (
        truth.groupby("hectare").agg(aggregations),
        read_exported_table(status, "cover-sample"),
    )
    x, y = transform_point(sample.longitude, sample.latitude, 4326, EQUAL_AREA_CRS)
    expected = hectares.loc[((NORTH - y) // 100 * 18 + (x - WEST) // 100).astype(int)].reset_index()
    assert expected.hectare.nunique() == len(sample) == 40
    assert_series_equal(
        sample.tree_cover_pct, 100 * expected.tree_cover_ha / expected.observed_ha, abs=0.2
    )
    assert_series_equal(sample.rainfall_mm, expected.hectare_mm, abs=0.05)
    assert_series_equal(sample.other_cover_pct, expected.other.where(expected.other <= 100))

    density = read_exported_table(status, "cover-density").fillna({"cover_from_pct": 200})
    assert_series_equal(
        density.groupby("product").probability.sum(), pd.Series(1, ["other", "this run"])
    )
    other_density = density.query("product == 'other'").set_index(
        ["rainfall_from_mm", "cover_from_pct"]
    )
    keys = [hectares.hectare_mm // 50 * 50, hectares.other // 2 * 2]
    assert_series_equal(
        other_density.observed_ha, hectares.groupby(keys).observed_ha.sum(), **HA_TOLERANCE
    )


def test_layers_are_catalogued_and_tables_export_to_parquet(savanna_run, tmp_path):
    status, *_ = savanna_run
    layers = "canopy_height hansen landcover other_cover rainfall reported zones"
    assert sorted(item.partition("-")[0] for item in status.items["ancillary"]) == layers.split()
    treecensus.export("zones", path := tmp_path / "zones.parquet", status.store, status.name)
    assert pd.read_parquet(path).zone[1] == "=Farm"


def test_real_ancillary_rasters_match_direct_reads(data_directory, tmp_path):
    """The Hansen and CHIRPS samples overlap in Haiti; the WorldCover sample covers São Tomé."""
    mask, ancillary_directory = (
        np.tile(np.uint8([1, 0, 0]), (600, 200)),
        data_directory / "ancillary",
    )
    (tmp_path / "a").mkdir()
    analysis = {
        "rainfall": ancillary_directory / "chirps",
        "hansen": ancillary_directory / "hansen",
    }
    transform = make_transform_around(-71.725, 18.675, "EPSG:32619", mask.shape, 1)
    status = run_with_stub_mask(tmp_path / "a", mask, transform, "EPSG:32619", analysis=analysis)
    annual_mm = 0
    for path in (ancillary_directory / "chirps").iterdir():
        with rasterio.open(path) as dataset:
            annual_mm += int(next(dataset.sample([(-71.725, 18.675)]))[0])
    assert read_exported_table(status, "cover-sample").rainfall_mm.mean() == pytest.approx(
        annual_mm, rel=0.02
    )
    lonlat = np.column_stack(
        transform_point(
            *(
                coordinates[::7, ::7].ravel()
                for coordinates in compute_pixel_centres(transform, mask.shape)
            ),
            32619,
            4326,
        )
    )
    with (
        rasterio.open(next(ancillary_directory.glob("hansen/*cover*"))) as cover,
        rasterio.open(next(ancillary_directory.glob("hansen/*loss*"))) as loss,
    ):
        indices = rasterio.transform.rowcol(cover.transform, *lonlat.T)
        hansen_pct = cover.read(1)[indices] * ~np.isin(loss.read(1)[indices], range(1, 21))
    assert read_exported_table(status, "hansen").hansen_cover_pct[0] == pytest.approx(
        hansen_pct.mean(), abs=2
    )

    transform = make_transform_around(6.715, 0.35, "EPSG:32632", mask.shape, 1)
    settings = {"analysis": {"landcover": ancillary_directory / "worldcover"}}
    status = run_with_stub_mask(tmp_path, mask, transform, "EPSG:32632", **settings)
    lonlat = transform_point(
        *(coordinates.ravel() for coordinates in compute_pixel_centres(transform, mask.shape)),
        32632,
        4326,
    )
    with rasterio.open(next(ancillary_directory.glob("worldcover/*"))) as dataset:
        rows, columns = rasterio.transform.rowcol(dataset.transform, *lonlat)
        window = (rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1)
        codes = dataset.read(1, window=window)[rows - rows.min(), columns - columns.min()]
    table = read_exported_table(status, "land-cover", "land_cover")
    for code, name in {10: "tree cover", 30: "grassland", 50: "built-up"}.items():
        assert table.observed_ha[name] == pytest.approx((codes == code).sum() / 1e4, abs=0.3)
