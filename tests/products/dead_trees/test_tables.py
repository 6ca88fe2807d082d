"""Tables of a synthetic forest over four tiles, compared with a spatial join of its crowns."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from pyproj import Proj
from rasterio.transform import Affine

import treecensus
from testkit.imagery import write_scene
from testkit.planted import (
    assert_series_equal,
    compute_pixel_centres,
    make_transform_around,
    read_exported_table,
    run_with_stub_crowns,
    transform_point,
    write_features,
)
from testkit.results import read_exported_crowns, read_exported_grid

# Four analysis blocks meet at the CRS origin, which lies inside the scene.
UTM, EQUAL_AREA_CRS = "EPSG:26911", "+proj=laea +lat_0=37.0017 +lon_0=-119.002 +datum=NAD83"
SHAPE = 1200, 1500
TRANSFORM = make_transform_around(-119, 37, UTM, SHAPE, 0.6)
AREA_FACTOR = 1 / Proj(UTM).get_factors(-119, 37).areal_scale
GRID_ORIGIN = np.round(np.array(transform_point(-119, 37, 4326, EQUAL_AREA_CRS)) / 1200) * 1200 + (
    -2400,
    2400,
)


def make_grid_transform(cell_m):
    return Affine(cell_m, 0, GRID_ORIGIN[0], 0, -cell_m, GRID_ORIGIN[1])


def make_strip(start_m, end_m):
    """Return a north-south strip from `start_m` to `end_m` east of the scene's west edge."""
    return shapely.box(
        TRANSFORM.c + start_m, TRANSFORM.f - 800, TRANSFORM.c + end_m, TRANSFORM.f + 80
    )


BEETLE, BORER = (11050, "Fir engraver"), (15000, "wood borers")
# Geometry, year, agent code, agent name and damage type.
SURVEYS = [
    (make_strip(0, 300), 2015, *BEETLE, 2),
    (make_strip(0, 300), 2015, *BORER, 11),  # the same record's second agent
    (make_strip(100, 200), 2018, 22000, "cankers", 2),  # Eq. 7: later
    (make_strip(250, 400), 2013, 41001, "bears", 2),  # Eq. 7: earlier
    (make_strip(350, 380), 2013, 70001, "herbicides", 2),  # same year, smaller polygon
    (make_strip(0, 900), 2019, 12000, "defoliators", 1),  # no mortality
    (make_strip(0, 900), 2021, *BEETLE, 2),  # after the imagery
    (make_strip(0, 900), 2011, *BEETLE, 2),  # before the lookback period
]
FIRES = [
    (make_strip(50, 150), "2015", "2015-08-01"),  # Eq. 8: same year as one survey, before the other
    (make_strip(390, 500), "2020", "2020-07-01"),
    (make_strip(600, 900), "2020", "2020-09-04"),  # after the acquisition date
]
# Expected (level 3, level 1) groups up to each distance in metres from the west edge.
EXPECTED_AGENTS = {
    0: ("no record", "no record"),
    50: ("bark beetles + wood borers", "biotic"),
    100: ("bark beetles + fire + wood borers", "abiotic + biotic"),
    200: ("cankers", "biotic"),
    300: ("bark beetles + wood borers", "biotic"),
    350: ("wild animals", "biotic"),
    380: ("human activities", "human"),
    390: ("wild animals", "biotic"),
    400: ("fire + wild animals", "abiotic + biotic"),
    500: ("fire", "abiotic"),
    999: ("no record", "no record"),
}
FOREST_TYPES = {370: "mixed conifer", 920: "western oak", 0: "not covered"}


def get_expected_agents(east_m, is_oak):
    agents = np.array(list(EXPECTED_AGENTS.values()), object)[
        np.searchsorted(list(EXPECTED_AGENTS), east_m)
    ]
    agents[(agents[:, 0] == "no record") & is_oak] = "drought", "abiotic"
    return agents


@pytest.fixture(scope="module")
def forest_run(tmp_path_factory):
    """The run's status, the expected attributes of its crowns and area, and its settings."""
    directory, rng = tmp_path_factory.mktemp("forest"), np.random.default_rng(2)
    crowns, is_brown = np.zeros((2, *SHAPE), bool)
    rows = []
    for top, left in np.argwhere(rng.random((79, 99)) < np.linspace(0.02, 0.4, 99)) * 15 + 7:
        side, brown = rng.choice([3, 5, 9]), rng.random() < 0.3
        crowns[top : top + side, left : left + side] = True
        is_brown[top : top + side, left : left + side] = brown
        rows.append((0.6 * (left + side / 2), 0.6 * (top + side / 2), 0.36 * side**2, brown))
    truth = pd.DataFrame(rows, columns=["east_m", "south_m", "area_m2", "brown"])

    types = rng.choice(np.uint16([370, 370, 920, 0]), (20, 20))
    live_density = rng.choice(np.float32([100, 300, 300, -9999]), (20, 20))
    loss = rng.choice(np.uint8([0, 0, 5, 22, 255]), (160, 160))
    shapes, *columns = zip(*SURVEYS, strict=True)
    names = "SURVEY_YEAR", "DCA_CODE", "DCA_COMMON_NAME", "DAMAGE_TYPE_CODE"
    survey = directory / "ids.gpkg"
    write_features(survey, shapes, UTM, "DAMAGE_AREAS", **dict(zip(names, columns, strict=True)))
    write_features(survey, [make_strip(0, 900)], UTM, "SURVEYED_AREAS", SURVEY_YEAR=[2019])
    cells = shapely.points(np.stack(compute_pixel_centres(make_grid_transform(240), (20, 20)), -1))
    points = [*cells[types == 920][:19], cells[types == 370][0], *cells[types == 370][:30]]
    attributes = {"SURVEY_YEAR": [2016] * 50, "DCA_CODE": [50003] * 20 + [11000] * 30}
    write_features(survey, points, EQUAL_AREA_CRS, "DAMAGE_POINTS", **attributes)
    shapes, years, days = zip(*FIRES, strict=True)
    (directory / "types.csv").write_text("Value,Name\n370,mixed conifer\n920,western oak\n")
    zones = {
        "North": shapely.box(-120, 37.001, -118, 38),
        "Plot": shapely.Point(-119, 37).buffer(2e-3),
    }
    settings = {
        "equal_area_crs": EQUAL_AREA_CRS,
        "zones": write_features(
            directory / "zones.geojson", zones.values(), 4326, name=list(zones)
        ),
        "analysis": {
            "surveys": survey,
            "survey_points": survey,
            "fires": write_features(
                directory / "fires.shp", shapes, UTM, YEAR_=years, ALARM_DATE=days
            ),
            "forest_types": write_scene(
                directory / "types.tif",
                types[None],
                make_grid_transform(240),
                EQUAL_AREA_CRS,
                nodata=0,
            ),
            "forest_type_names": directory / "types.csv",
            "live_trees": write_scene(
                directory / "live.tif", live_density[None], make_grid_transform(240), EQUAL_AREA_CRS
            ),
            "live_trees_per": "acre",
            "hansen": write_scene(
                directory / "loss.tif",
                loss[None],
                make_grid_transform(30),
                EQUAL_AREA_CRS,
                nodata=255,
            ),
        },
    }
    status = run_with_stub_crowns(directory, crowns, is_brown, TRANSFORM, UTM, **settings)

    def annotate_points(samples):
        x, y = TRANSFORM.c + samples.east_m.to_numpy(), TRANSFORM.f - samples.south_m.to_numpy()
        lonlat, (x, y) = (
            transform_point(x, y, UTM, 4326),
            transform_point(x, y, UTM, EQUAL_AREA_CRS),
        )
        cell = {
            cell_m: (
                ((GRID_ORIGIN[1] - y) // cell_m).astype(int),
                ((x - GRID_ORIGIN[0]) // cell_m).astype(int),
            )
            for cell_m in (30, 100, 240)
        }
        zone_masks = [shapely.contains_xy(zones[name], *lonlat) for name in ("Plot", "North")]
        agents = get_expected_agents(samples.east_m, types[cell[240]] == 920)
        return samples.assign(
            zone=np.select(zone_masks, ["Plot", "North"], "outside zones"),
            level_3=agents[:, 0],
            level_1=agents[:, 1],
            forest_type=pd.Series(types[cell[240]]).map(FOREST_TYPES),
            live_per_ha=np.where(live_density > 0, live_density * 2.47105, np.nan)[cell[240]],
            loss=pd.Series(loss[cell[30]]).map(
                {0: "no loss", 22: "no loss", 5: "loss", 255: "not covered"}
            ),
            **{f"cell_{cell_m}": rows * 1000 + columns for cell_m, (rows, columns) in cell.items()},
        )

    south_m, east_m = np.mgrid[1.5:720:3, 1.5:900:3].reshape(2, -1)
    area_samples = pd.DataFrame({"east_m": east_m, "south_m": south_m, "ha": 9e-4 * AREA_FACTOR})
    return (
        status,
        annotate_points(truth.assign(trees=1)),
        annotate_points(area_samples),
        settings | {"imagery": directory / "a_20200715.tif"},
    )


def sum_by_zone(truth, *keys, column="trees"):
    totals = truth.groupby([np.full(len(truth), "all"), *keys])[column].sum()
    return pd.concat([totals, truth.groupby(["zone", *keys])[column].sum()])


def get_nonzero_counts(table):
    return table.dead_trees[table.dead_trees > 0]


def test_zone_rows_sum_to_run_totals(forest_run):
    status, truth, area_samples, _ = forest_run
    table = read_exported_table(status, "zones", "zone")
    assert len(status.tiles) == 4
    assert_series_equal(table.dead_trees, sum_by_zone(truth))
    assert_series_equal(table.brown_stage, sum_by_zone(truth, column="brown"))
    assert_series_equal(
        table.dead_canopy_ha, sum_by_zone(truth, column="area_m2") * AREA_FACTOR / 1e4, abs=1e-4
    )
    assert_series_equal(table.observed_ha, sum_by_zone(area_samples, column="ha"), abs=0.03)
    assert table.observed_ha["Plot"] == pytest.approx(table.zone_ha["Plot"], rel=1e-4)
    for column in ("observed_ha", "dead_trees", "dead_canopy_ha"):
        assert table[column][1:].sum() == pytest.approx(status.totals[column], abs=2e-4)
    assert_series_equal(read_exported_crowns(status).zone.value_counts(), truth.zone.value_counts())


def test_agents_follow_equations_7_and_8(forest_run):
    status, truth, area_samples, _ = forest_run
    table = read_exported_table(status, "agents", "level", "zone", "agent")
    for level in (1, 3):
        assert_series_equal(
            get_nonzero_counts(table.loc[level]), sum_by_zone(truth, f"level_{level}")
        )
    # Area is attributed to the agents at the centre of its 30 m cell.
    rows, columns = np.divmod(area_samples.cell_30.to_numpy(), 1000)
    east_m = (
        transform_point(
            *make_grid_transform(30) @ (columns + 0.5, rows + 0.5), EQUAL_AREA_CRS, UTM
        )[0]
        - TRANSFORM.c
    )
    expected = area_samples.ha.groupby(
        get_expected_agents(east_m, area_samples.forest_type == "western oak")[:, 0]
    ).sum()
    assert_series_equal(table.observed_ha[3]["all"].loc[lambda ha: ha > 0], expected, abs=0.05)
    totals = table.xs("all", level="zone").groupby("level").sum()
    assert totals.dead_trees.tolist() == [len(truth)] * 4
    assert totals.observed_ha.tolist() == pytest.approx(
        [status.totals["observed_ha"]] * 4, abs=1e-3
    )
    assert "fir engraver (11050); fire (30000); wood borers (15000)" in set(
        read_exported_crowns(status).agents
    )
    drought_types = read_exported_table(status, "drought-types", "forest_type")
    assert drought_types.points.to_dict() == {"mixed conifer": 1, "western oak": 19}
    assert drought_types.is_prone.tolist() == [False, True]


def test_forest_type_and_mortality_tables_match_spatial_join(forest_run):
    status, truth, area_samples, _ = forest_run
    table = read_exported_table(status, "forest-types", "zone", "forest_type")
    assert_series_equal(get_nonzero_counts(table), sum_by_zone(truth, "forest_type"))
    live_samples = area_samples.assign(live=area_samples.ha * area_samples.live_per_ha)
    expected = (
        100
        * sum_by_zone(truth.dropna(), "forest_type")
        / sum_by_zone(live_samples, "forest_type", column="live")
    )
    assert_series_equal(table.mortality_pct["all"].dropna(), expected["all"].dropna(), rel=0.01)
    table = read_exported_table(status, "mortality", "zone", "live_map").loc["all"]
    assert table.dead_trees["not covered"] == truth.live_per_ha.isna().sum() > 0
    assert np.isnan(table.mortality_pct["not covered"])

    grid, transform, _ = read_exported_grid(status, "mortality-pct-240m")
    cells = (
        live_samples.dropna().groupby("cell_240").agg({"live": "sum", "ha": "sum"}).query("ha > 3")
    )
    rows, columns = np.divmod(cells.index, 1000)
    mortality_pct = grid[
        rows - round((GRID_ORIGIN[1] - transform.f) / 240),
        columns - round((transform.c - GRID_ORIGIN[0]) / 240),
    ]
    expected = 100 * truth.cell_240.value_counts()[cells.index] / cells.live
    assert mortality_pct.tolist() == pytest.approx(expected.tolist(), rel=0.01)
    distribution = read_exported_table(status, "mortality-spread", "forest_type")
    quartiles = distribution.loc["all", ["p25_pct", "p50_pct", "p75_pct"]].tolist()
    assert quartiles == pytest.approx(np.percentile(grid.compressed(), [25, 50, 75]), abs=1e-3)
    assert distribution.cells[1:].sum() == distribution.cells["all"] == grid.count()


def test_group_size_and_hansen_tables_match_spatial_join(forest_run):
    status, truth, *_ = forest_run
    assert_series_equal(
        get_nonzero_counts(read_exported_table(status, "hansen", "zone", "loss")),
        sum_by_zone(truth, "loss"),
    )
    table = read_exported_table(status, "group-sizes", "trees_per_cell")
    size = truth.groupby("cell_30").trees.transform("sum")
    assert_series_equal(get_nonzero_counts(table), size.value_counts())
    assert_series_equal(table.missed_dead_trees[1:], (truth.loss == "no loss").groupby(size).sum())
    assert table.cumulative_pct[3] == pytest.approx(100 * (size <= 3).mean(), abs=1e-4)
    assert table.observed_ha.sum() == pytest.approx(status.totals["observed_ha"], abs=1e-3)


def test_hotspot_stretch_uses_run_wide_percentiles(forest_run, tmp_path):
    status, *_ = forest_run
    treecensus.export("hotspots-100m", out := tmp_path / "hot.tif", status.store, status.name)
    with rasterio.open(out) as dataset:
        colours = dataset.read()
    scale = read_exported_table(status, "hotspot-scale")
    for band, row in zip(colours, scale.itertuples(), strict=True):
        grid = read_exported_grid(status, row.layer)[0]
        low, high = np.percentile(grid.compressed(), [2, 98])
        assert (row.low, row.high) == pytest.approx((low, high), abs=1e-4)
        assert np.abs(1 + 254 * ((grid - low) / (high - low)).clip(0, 1) - band).max() < 0.51
        assert ((band == 0) == read_exported_grid(status, "count-100m")[0].mask).all()


def test_changed_layers_reuse_mosaic_and_inference(forest_run, tmp_path, cli):
    status, truth, _, settings = forest_run
    run_options = {"store": status.store, "name": "other", "min_area_m2": 0}
    (levels := tmp_path / "levels.csv").write_text(
        "Our groups\n\nDCA code;Level 1;Level 2;Level 3\n11000;Pests;a;a\n15000;pests;b;b\n"
    )
    settings = settings | {"analysis": settings["analysis"] | {"agent_levels": levels}}
    regrouped_run = treecensus.run("dead-trees", **settings, **run_options)
    assert regrouped_run.items["postprocess"] == status.items["postprocess"]
    table = read_exported_table(regrouped_run, "agents", "level", "zone", "agent").dead_trees
    assert table[1, "all", "Pests"] == (truth.level_3 == "bark beetles + wood borers").sum()
    assert table[1, "all", "cankers (22000)"] == (truth.level_3 == "cankers").sum()

    flags = "--store", status.store, "--name", "other"
    assert (
        cli(
            "run",
            "dead-trees",
            "--imagery",
            settings["imagery"],
            *flags,
            "--zones",
            settings["zones"],
        )[0]
        == 0
    )
    default_run = treecensus.status(status.store, "other")
    assert [
        default_run.items[step] == status.items[step] for step in ("mosaic", "infer", "postprocess")
    ] == [
        1,
        1,
        0,
    ]
    exit_code, output = cli("export", "agents", tmp_path / "a.csv", *flags)
    assert (exit_code, "analysis.surveys" in output) == (2, True)


def test_crowns_inside_thomas_fire_perimeter_are_attributed_to_fire(data_directory, tmp_path):
    """The scene straddles the real fire perimeter."""
    path = data_directory / "ancillary/calfire/thomas_fire.shp"
    perimeter = geopandas.read_file(path).to_crs(4326).make_valid().union_all()
    edge = shapely.get_coordinates(perimeter.convex_hull)[3]
    crowns = np.tile(np.pad(np.ones((3, 3), bool), 8), (20, 20))
    transform = make_transform_around(*edge, UTM, crowns.shape, 0.6)
    status = run_with_stub_crowns(tmp_path, crowns, False, transform, UTM, analysis={"fires": path})
    crown_table = read_exported_crowns(status)
    is_burnt = shapely.contains_xy(perimeter, crown_table.longitude, crown_table.latitude)
    assert 0 < is_burnt.sum() < 400
    assert ((crown_table.agents == "fire (30000)") == is_burnt).all()
