import geopandas
import numpy as np
import pytest
import shapely
from pyproj import Geod

from treecensus.errors import InputError
from treecensus.sources.ancillary.zones import read_zones

BOXES = [shapely.box(0, 0, 2, 2), shapely.box(1, 1, 1.5, 1.5), shapely.box(3, 0, 4, 1)]


def write_zones(directory, shapes=BOXES, crs=4326, **columns):
    geopandas.GeoDataFrame(columns, geometry=shapes, crs=crs).to_file(path := directory / "z.gpkg")
    return str(path)


def get_zone_names(zones, *points):
    return [zones.names[index] for index in zones.overlay.sample_points(*np.array(points, float).T)]


@pytest.mark.parametrize("step", [1, -1])
def test_smaller_zone_owns_overlap_in_any_order(tmp_path, caplog, step):
    path = write_zones(tmp_path, BOXES[::step], Name=["County ", "Park", "County"][::step])
    zones = read_zones(path)
    names = get_zone_names(zones, (0.5, 0.5), (1.2, 1.2), (3.5, 0.5), (9, 9))
    assert names == ["County", "Park", "County", "outside zones"]
    assert "overlap, such as County and Park" in caplog.text


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({}, ["1", "2", "3"]),
        ({"nr": [10, 2, None]}, ["2", "10", "unnamed"]),
        ({"name": ["Forêt", "Fore\u0302t", "Pré"]}, ["Forêt", "Pré"]),
        ({"Bezirk": ["b", "A", " "], "ha": [1, 2, 3]}, ["A", "b", "unnamed"]),
        ({"ISO": ["a", "b", "c"], "NAME": ["x", "y", "z"]}, ["x", "y", "z"]),
    ],
)
def test_name_field_is_detected(tmp_path, columns, names):
    assert read_zones(write_zones(tmp_path, **columns)).names[1:] == names


def test_ambiguous_or_reserved_zone_names_are_rejected(tmp_path):
    path = write_zones(tmp_path, one=["a", "b", "a"], two=["all", "y", "z"], three=["n", "n", "s"])
    for fields, message in [
        ((), "--zone-field to one of: one, two, three"),
        (("four",), "no field four"),
        (("TWO",), "Rename 'all'"),
        (("one", "three"), "a is in two regions"),
    ]:
        with pytest.raises(InputError, match=message):
            read_zones(path, *fields)


def test_zone_across_antimeridian_has_correct_lookup_and_area(tmp_path):
    island = shapely.box(790_000, 8_150_000, 850_000, 8_200_000)
    zones = read_zones(write_zones(tmp_path, [island], 32760))
    assert get_zone_names(zones, (179.9, -16.5), (-179.9, -16.5), (0, -16.5)) == [
        "1",
        "1",
        zones.names[0],
    ]
    assert zones.areas_ha[1] == pytest.approx(island.area / 1e4, rel=3e-3)


def test_african_country_areas_match_geodesic_areas(data_directory, caplog):
    zones = read_zones(str(path := data_directory / "ancillary/naturalearth/africa_110m.geojson"))
    countries = geopandas.read_file(path).set_index("NAME").segmentize(0.01).orient_polygons()
    for name, area_ha in zip(zones.names[1:], zones.areas_ha[1:], strict=True):
        geodesic_m2, _ = Geod(ellps="WGS84").geometry_area_perimeter(countries[name])
        assert area_ha == pytest.approx(geodesic_m2 / 1e4, rel=1e-5)
    assert "overlap" not in caplog.text
