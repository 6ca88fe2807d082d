import datetime as dt

import numpy as np
import pandas as pd
import pytest
import shapely

from testkit.planted import write_features
from treecensus.errors import InputError
from treecensus.products.dead_trees.agents import (
    AgentAttribution,
    AgentHierarchy,
    find_drought_prone_types,
    format_agent,
    rank_surveys,
)
from treecensus.products.dead_trees.ancillary import AGENT_LEVELS_PATH
from treecensus.products.dead_trees.damage import (
    RecordFilter,
    read_agent_levels,
    read_drought_points,
    read_fires,
    read_surveys,
)

RECORD_FILTER = RecordFilter(shapely.box(-121, 36, -118, 39), 2012, 2020, dt.date(2020, 7, 15))
PLOT = shapely.box(-120, 37, -119.9, 37.1)


def test_equation_7_ranks_by_latest_year_then_smallest_area():
    years, areas = np.array([2016, 2014, 2016, 2020]), np.array([5.0, 1, 2, 9])
    assert rank_surveys(years, areas, np.array(list("abcd"))).tolist() == [1, 0, 2, 3]


@pytest.mark.parametrize(
    ("polygon", "fire_year", "is_prone", "agents"),
    [
        (1, 2015, False, "borer (15000)"),
        (1, 2016, False, "borer (15000); fire (30000)"),
        (1, 2017, True, "borer (15000); fire (30000)"),
        (1, 0, True, "borer (15000)"),
        (2, 2019, False, "fire (30000)"),
        (0, 2012, True, "fire (30000)"),
        (0, 0, True, "drought-prone forest type (50003)"),
        (0, 0, False, "no record"),
    ],
)
def test_equation_8_attributes_mortality_agents(polygon, fire_year, is_prone, agents):
    causes = AgentAttribution(["borer (15000)", "fire (30000)"], [2016, 2018])
    (cause_index,) = causes.assign_codes(
        np.array([polygon]), np.array([fire_year]), np.array([is_prone])
    )
    assert causes.labels[cause_index] == agents


def test_drought_prone_type_requires_minimum_fraction_and_point_count():
    types = np.repeat([-1, 370, 920, 940], [500, 9, 80, 11])
    assert find_drought_prone_types(types, 10, 10).is_prone.tolist() == [False, False, True, True]
    assert find_drought_prone_types(types, 10, 12).is_prone.tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        (
            "cut-off.shp",
            {
                "SURVEY_YEA": [2016.0] * 3,
                "DCA_CODE": [11050, 15000, 12000],
                "DAMAGE_TYP": ["Mortality", "Mortality - Previously Undocumented", "Topkill"],
            },
        ),
        ("lower.geojson", {"Date": ["16/08/2016"] * 2, "dca code": ["15000", " 11050"]}),
        (
            "old.gpkg",
            {"RPT_YR": ["2016"], "DCA1": [11050], "DCA2": [12000], "DCA3": [15000]}
            | {"DMG_TYPE1": [2], "DMG_TYPE2": [1], "DMG_TYPE3": [2]},
        ),
    ],
)
def test_read_surveys_accepts_published_schemas(tmp_path, name, columns):
    path = write_features(tmp_path / name, [PLOT] * len(pd.DataFrame(columns)), 4326, **columns)
    rows = read_surveys(str(path), RECORD_FILTER).select(["agents", "year"]).to_pylist()
    assert rows == [{"agents": "agent (11050); agent (15000)", "year": 2016}]


def test_undated_and_out_of_range_records_are_excluded(tmp_path, caplog):
    dates = pd.to_datetime(["2020-07-15", "2020-07-16", None, None, "2015-01-01"])
    shapes = [PLOT] * 4 + [shapely.box(0, 0, 1, 1)]
    years = ["2020", "2020", "2012", None, "2015"]
    path = write_features(tmp_path / "a.gpkg", shapes, 4326, YEAR_=years, ALARM_DATE=dates)
    assert read_fires(str(path), RECORD_FILTER)["year"].to_pylist() == [2012, 2020]
    assert "1 records" in caplog.text
    path = write_features(tmp_path / "b.gpkg", [PLOT], 4326, year=[1999], agent=["drought"])
    assert (
        len(read_surveys(str(path), RECORD_FILTER))
        == len(read_fires(str(path), RECORD_FILTER))
        == 0
    )
    assert "no records in the area from 2012 to 2020" in caplog.text
    path = write_features(tmp_path / "c.gpkg", shapes[4:], 4326, year=[2015], agent=["drought"])
    assert (
        len(read_surveys(str(path), RECORD_FILTER))
        == len(read_drought_points(str(path), RECORD_FILTER))
        == 0
    )


@pytest.mark.parametrize(
    ("reader", "columns", "message"),
    [
        (read_surveys, {"year": [2016], "pest": ["x"]}, "dca_code.*Available fields: year, pest"),
        (read_surveys, {"year": [2016], "dca_code": ["MPB"]}, "invalid agent code 'MPB'"),
        (read_fires, {"year": [16]}, "invalid year '16'"),
        (read_drought_points, {"year": [2016], "agent": ["drought"]}, "contains no points"),
    ],
)
def test_invalid_records_raise_input_error(tmp_path, reader, columns, message):
    with pytest.raises(InputError, match=message):
        reader(str(write_features(tmp_path / "a.gpkg", [PLOT], 4326, **columns)), RECORD_FILTER)


def test_bundled_agent_levels_cover_all_forest_service_codes(data_directory):
    levels = AgentHierarchy(read_agent_levels(str(AGENT_LEVELS_PATH)).to_pandas())
    codes = pd.read_csv(data_directory / "ancillary/usfs-ids/dca_code_lookup.csv")
    groups = {code: levels.get_groups(format_agent(name, code)) for code, name in codes.to_numpy()}
    assert None not in groups.values()
    assert [groups[code][2] for code in (11006, 50003, 50005, 70001)] == [
        "bark beetles",
        "drought",
        "other abiotic",
        "human activities",
    ]
