import pytest

from treecensus.sources.files.dates import infer_years, parse_acquisition_date


@pytest.mark.parametrize(
    ("name", "tags", "expected_date", "expected_year"),
    [
        ("m_4307308_nw_18_030_20230622_20231113", {}, "2023-06-22", 2023),
        ("flight 2020-07-15", {}, "2020-07-15", 2020),
        ("ar081_2021_n_05_02_0", {}, "None", 2021),
        ("scene_2019", {"ACQUISITION_DATE": "2020:07:15 10:00:00"}, "2020-07-15", 2020),
        ("tile_20159", {}, "None", None),
        ("change_2018_2020", {}, "None", None),
    ],
)
def test_date_and_year_are_parsed_from_name_or_tags(name, tags, expected_date, expected_year):
    parsed_date = parse_acquisition_date(name, tags)
    assert (str(parsed_date), parsed_date.year if parsed_date else infer_years([name])[0]) == (
        expected_date,
        expected_year,
    )
