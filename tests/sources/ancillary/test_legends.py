"""User-supplied lookup tables: reported areas, agent levels and legends."""

import pandas as pd
import pytest

from treecensus.errors import InputError
from treecensus.products.dead_trees.agents import AgentHierarchy
from treecensus.products.dead_trees.damage import read_agent_levels
from treecensus.products.tree_cover.reported_areas import read_reported_areas
from treecensus.sources.ancillary.legends import read_legend

ZONES = ["Côte d'Ivoire", "Mali"]


def write_csv(directory, text):
    (path := directory / "table.csv").write_text(text, encoding="utf-8")
    return str(path)


def read_zone_areas(path):
    return read_reported_areas(path, ZONES, 2019)


@pytest.mark.parametrize(
    "text",
    [
        "zone,forest_ha\nCôte d'Ivoire,2836700\nMali,13296000\n",
        "FRA\n\nCountry;Forest area (1 000 ha)\nCOTE D’IVOIRE;2 836,7\nChad;4313\nmali;13296\n",  # noqa: RUF001
        "Name\tYear\tForest (km²)\nMali\t2010\t1\nCote dIvoire\t2015\t28367\nMali\t2015\t132960\n"
        "Mali\t2020\t2\n",
    ],
)
def test_reported_areas_are_parsed_to_hectares_by_zone(tmp_path, text):
    table = read_zone_areas(write_csv(tmp_path, text)).to_pydict()
    assert table == {"zone": ZONES, "reported_forest_ha": pytest.approx([2_836_700, 13_296_000])}


def test_run_without_zones_requires_single_reported_row(tmp_path):
    pd.DataFrame({"Forest ha": [5], "OWL (acres)": [1000]}).to_excel(path := tmp_path / "a.xlsx")
    (row,) = read_reported_areas(str(path), [], None).to_pylist()
    assert list(row.values()) == ["all", 5, pytest.approx(404.686, abs=1e-3)]
    with pytest.raises(InputError, match="Set --zones"):
        read_reported_areas(write_csv(tmp_path, "forest_ha\n1\n2\n"), [], None)


def test_agent_lookup_tries_code_then_name_then_code_group(tmp_path):
    text = "code,agent,level 1,level 2,level 3\n11000,,x,x,c\n,Fir Engraver,x,x,b\n11006,,X,x,a\n"
    levels = AgentHierarchy(read_agent_levels(write_csv(tmp_path, text)).to_pandas())
    agents = "fir engraver (11006); fir engraver (11050); ips (11030); bears (41001)"
    assert levels.format_group_name(agents, 3) == "a + b + bears (41001) + c"
    assert levels.format_group_name(agents, 1) == "bears (41001) + x"


LEVELS_HEADER = "code,level_1,level_2,level_3\n"


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_zone_areas, "country,forest\nMali,5\n", "unit in the header"),
        (read_zone_areas, 'country,forest_ha\nMali,"13,296"\n', "row 2.*decimals or thousands"),
        (read_zone_areas, "country,forest_ha\nMali,5\nMALI,6\n", "row 3: duplicate zone Mali"),
        (read_zone_areas, "country,forest_ha\nMLI,5\n", "'MLI'.*--zone-field"),
        (read_zone_areas, "country,forest_ha\nMali,-5\n", "row 2: the forest area is negative"),
        (read_zone_areas, "country,year,forest_ha\nMali,2020,5\nMali,2025,5\n", "several years"),
        (
            read_agent_levels,
            f"{LEVELS_HEADER}11000,a,b,c\n12000,,b,d\n",
            "row 3: the level_1 is empty",
        ),
        (read_agent_levels, f"{LEVELS_HEADER}11000,a,b,c\n11000,a,b,d\n", "row 3 conflicts"),
        (read_agent_levels, f"{LEVELS_HEADER},a,b,c\n", "row 2: both the code and the agent"),
        (read_agent_levels, f"{LEVELS_HEADER}11.000,a,b,c\n", "'11.000'"),
        (read_agent_levels, "level_1,level_2,level_3\na,b,c\n", "`code` or `agent`"),
        (read_legend, "code,name\n1.5,oak\n", "not a whole number"),
    ],
)
def test_invalid_table_raises_input_error(tmp_path, reader, text, message):
    with pytest.raises(InputError, match=message):
        reader(write_csv(tmp_path, text))
