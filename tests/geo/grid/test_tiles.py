import geopandas
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from treecensus.geo.grid.lonlat import compute_bbox
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.projections import (
    is_equal_area,
    select_equal_area_crs,
    select_working_grid,
)
from treecensus.geo.grid.tiles import (
    Tile,
    find_intersecting_tiles,
    make_tile_clipper,
    split_into_tiles,
)
from treecensus.geo.grid.windows import extract_polygons
from treecensus.io.vector.aoi import read_area


@given(st.integers(-90, 89), st.integers(-180, 179))
def test_tile_name_round_trips(south, west):
    assert Tile.parse(Tile(south, west).name) == (south, west)


@pytest.mark.parametrize(
    ("longitude", "latitude", "name", "crs"),
    [
        (-118.5, 36.5, "N36W119", "EPSG:32611"),
        (-120.01, 36.0, "N36W121", "EPSG:32610"),
        (-0.5, -0.5, "S01W001", "EPSG:32730"),
        (179.9, -16.5, "S17E179", "EPSG:32760"),
    ],
)
def test_tiles_are_named_by_south_west_corner(longitude, latitude, name, crs):
    tile = Tile.from_lonlat(longitude, latitude)
    assert (tile.name, tile.utm_crs) == (name, crs)


def test_degree_aligned_bbox_excludes_adjacent_tiles():
    assert [tile.name for tile in find_intersecting_tiles(shapely.box(-120, 36, -118, 37))] == [
        "N36W120",
        "N36W119",
    ]


def test_antimeridian_area_has_tiles_on_both_sides():
    area = read_area("179.5,-17,-179.5,-16.5")
    assert [tile.name for tile in find_intersecting_tiles(area)] == ["S17W180", "S17E179"]
    assert compute_bbox(area) == [179.5, -17, -179.5, -16.5]


def test_california_tiles_match_geopandas(data_directory):
    path = data_directory / "ancillary/naturalearth/california_50m.geojson"
    state = geopandas.read_file(path).union_all()
    candidates = [Tile(south, west) for south in range(30, 45) for west in range(-127, -112)]
    assert find_intersecting_tiles(read_area(str(path))) == [
        t for t in candidates if (t.polygon & state).area
    ]


def test_working_grid_follows_majority_of_imagery():
    tile = Tile.parse("N37W120")
    same_zone = PixelGrid.from_origin("EPSG:26911", 0.6, 300_000.1, 4_140_000)
    next_zone = PixelGrid.from_origin("EPSG:26910", 0.3, 760_000.2, 4_140_000.3)
    far_zone = PixelGrid.from_origin("EPSG:26914", 0.6)
    assert select_working_grid(
        tile, [(same_zone, 2), (next_zone, 1)], 0.6
    ) == PixelGrid.from_origin("EPSG:26911", 0.6, 0.1)
    assert select_working_grid(
        tile, [(same_zone, 1), (next_zone, 2)], 0.6
    ) == PixelGrid.from_origin("EPSG:26910", 0.6)
    assert select_working_grid(tile, [(far_zone, 1)], 0.6) == PixelGrid.from_origin(
        "EPSG:32611", 0.6
    )


@pytest.mark.parametrize(
    "area", ["-124,32,-114,42", "-18,-35,52,38", "179,-17,-179,-16", "-160,60,-150,65"]
)
def test_default_crs_is_equal_area(area):
    assert is_equal_area(select_equal_area_crs(read_area(area)))
    assert not is_equal_area("EPSG:3857")


@given(st.lists(st.tuples(st.floats(-4, 4), st.floats(-4, 4)), min_size=3, max_size=12))
def test_split_into_tiles_matches_direct_intersection(corners):
    area = shapely.MultiPoint(corners).convex_hull.buffer(1e-4) - shapely.Point(0, 0).buffer(1.5)
    tile_parts, clip_to_tile = split_into_tiles(area), make_tile_clipper(area)
    for tile in tile_parts:
        assert clip_to_tile(tile).area == pytest.approx((area & tile.padded_polygon).area)
    for tile in (Tile(south, west) for south in range(-5, 5) for west in range(-5, 5)):
        expected = area & tile.polygon
        assert (tile in tile_parts) == (expected.area > 0)
        assert (
            tile_parts.get(tile, shapely.Polygon()) ^ shapely.union_all(extract_polygons(expected))
        ).area < 1e-9
