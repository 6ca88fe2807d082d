"""Areas of interest at any location and in any supported file format."""

import json
import zipfile

import geopandas
import numpy as np
import pystac
import pytest
import s3fs
import shapely
from pyproj import Geod

from testkit.imagery import write_layers
from testkit.stac import schemas  # noqa: F401

LOCATIONS = {
    "antimeridian": ((180, -16.5, "EPSG:32760"), "179.9,-17,-179.9,-16", ["S17W180", "S17E179"]),
    "south and west": ((-60.5, -3.5, "EPSG:32720"), "-61,-4,-60,-3", ["S04W061"]),
}


@pytest.mark.parametrize("case", LOCATIONS)
def test_southern_and_antimeridian_aois_yield_tiles_and_valid_stac(harness, case, request):
    location, bbox, tiles = LOCATIONS[case]
    transform = harness.make_transform(*location)
    result = harness.run_and_export(
        harness.write_scene(transform=transform, crs=location[2]), "--aoi", bbox
    )
    assert list(result.status.tiles) == tiles
    harness.translate_to_default(result, transform).assert_same(harness.baseline)
    items = list(pystac.Catalog.from_file(harness.store / "catalog.json").get_items(recursive=True))
    for item in items:
        west, south, east, north = item.bbox
        outline = shapely.geometry.shape(item.geometry)
        assert (outline.is_valid, outline.area <= 1, south < north < 0) == (True, True, True)
        assert (east - west) % 360 <= 1
    request.getfixturevalue("schemas")
    assert all(item.validate() for item in items)


AOI = shapely.box(-118.501, 37.499, -118.499, 37.501)
AOI_FRAME = geopandas.GeoDataFrame(geometry=[AOI], crs=4326)
AOI_KM2 = abs(Geod(ellps="WGS84").geometry_area_perimeter(AOI)[0]) / 1e6
AOI_HALVES = [shapely.clip_by_rect(AOI, west, 37, west + 1, 38) for west in (-119.5, -118.5)]


def make_file_writer(name, crs=4326, **options):
    def write_aoi(directory):
        AOI_FRAME.to_crs(crs).to_file(directory / name, **options)
        return directory / name

    return write_aoi


def make_zip_writer(name, member_name, to_archive_name, **options):
    def write_aoi(directory):
        stem = make_file_writer(member_name, **options)(directory).stem
        with zipfile.ZipFile(directory / name, "w") as archive:
            for path in directory.glob(f"{stem}.*"):
                archive.write(path, to_archive_name(path.name))
            archive.writestr("read me.txt", "An area")
        return directory / name

    return write_aoi


def make_text_writer(name, text):
    def write_aoi(directory):
        (directory / name).write_text(text, encoding="utf-8")
        return directory / name

    return write_aoi


def make_layers_writer(name, suffix="", **layers):
    return lambda directory: f"{write_layers(directory / name, 'EPSG:4326', **layers)}{suffix}"


def write_parquet(directory):
    AOI_FRAME.to_crs(3310).to_parquet(directory / "a.parquet")
    return directory / "a.parquet"


def build_kml(*shapes):
    def build_placemark(shape):
        points = " ".join(f"{x},{y},0" for x, y in shapely.get_coordinates(shape))
        coordinates = f"<coordinates>{points}</coordinates>"
        ring = f"<outerBoundaryIs><LinearRing>{coordinates}</LinearRing></outerBoundaryIs>"
        geometry_xml = (
            f"<Polygon>{ring}</Polygon>" if shape.area else f"<Point>{coordinates}</Point>"
        )
        return f"<Folder><name>Plots</name><Placemark>{geometry_xml}</Placemark></Folder>"

    document = f"<Document>{''.join(map(build_placemark, shapes))}</Document>"
    return f'<kml xmlns="http://www.opengis.net/kml/2.2">{document}</kml>'


def build_polygon_geojson(points):
    return json.dumps({"type": "Polygon", "coordinates": [np.asarray(points).tolist()]})


COMMON_CASES = {
    "geojson": make_file_writer("a.geojson"),
    "geopackage": make_file_writer("a.GPKG", 3310, driver="GPKG"),
    "zipped shapefile": make_zip_writer("Area.ZIP", "a.shp", "my area/{}".format, crs=26911),
    "kml": make_file_writer("a.kml", driver="KML"),
}
RARE_CASES = {
    "upper-case shapefile in a zip": make_zip_writer("b.zip", "a.shp", str.upper),
    "kmz": make_zip_writer("b.kmz", "a.kml", lambda _: "doc.kml", driver="LIBKML"),
    "zipped geopackage": make_zip_writer("b.zip", "a.gpkg", str),
    "shapefile in feet": make_file_writer("Forêt 1.shp", 2228),
    "folder of a shapefile": lambda directory: make_file_writer("a.shp")(directory).parent,
    "geodatabase": make_file_writer("a.gdb", driver="OpenFileGDB"),
    "geoparquet": write_parquet,
    "crs with heights": make_file_writer("a.gpkg", "EPSG:26911+5703"),
    "kml folders and a pin": make_text_writer("a.kml", build_kml(*AOI_HALVES, AOI.centroid)),
    "an open ring with a byte order mark": make_text_writer(
        "a.json", "\ufeff" + build_polygon_geojson(AOI.exterior.coords[:4])
    ),
    "longitudes to 360": make_text_writer(
        "a.json", build_polygon_geojson(np.add(AOI.exterior.coords, (360, 0)))
    ),
    "features that overlap": make_layers_writer("a.gpkg", plots=[AOI, *AOI_HALVES]),
    "beside points": make_layers_writer("a.gpkg", camps=[AOI.centroid], plots=[AOI]),
    "a chosen layer": make_layers_writer("a.gpkg", "#Plots", state=[AOI.buffer(1)], plots=[AOI]),
    "from home": lambda directory: "~/" + make_file_writer("a.geojson")(directory).name,
    "a list": lambda _: "[-118.501, 37.499, -118.499, 37.501]",
    "spaces and minus signs": lambda _: "\N{MINUS SIGN}118.501 37.499 -118.499 37.501",
}


def measure_planned_km2(harness, aoi):
    status = harness.plan_run(harness.write_scene(), "--aoi", aoi)
    assert not status.tiles_without_imagery
    return status.imagery_km2


@pytest.mark.parametrize("case", COMMON_CASES)
def test_common_aoi_format_is_read(harness, case):
    assert measure_planned_km2(harness, COMMON_CASES[case](harness.directory)) == pytest.approx(
        AOI_KM2, rel=0.003
    )


@pytest.mark.parametrize("case", RARE_CASES)
def test_rare_aoi_format_is_read(tree_cover, case, monkeypatch):
    monkeypatch.setenv("HOME", str(tree_cover.directory))
    assert measure_planned_km2(tree_cover, RARE_CASES[case](tree_cover.directory)) == pytest.approx(
        AOI_KM2, rel=0.003
    )


def test_shapefile_aoi_is_read_from_s3(tree_cover, bucket):
    for path in make_file_writer("a.shp", 3310)(tree_cover.directory).parent.glob("a.*"):
        s3fs.S3FileSystem().put(str(path), f"{bucket}/areas/{path.name}")
    for aoi in (f"{bucket}/areas/a.shp", f"{bucket}/areas"):
        assert measure_planned_km2(tree_cover, aoi) == pytest.approx(AOI_KM2, rel=0.003)


def test_aoi_ring_crossing_antimeridian_is_unwrapped(tree_cover):
    ring = [[179.5, -17], [-179.5, -17], [-179.5, -16], [179.5, -16], [179.5, -17]]
    imagery = tree_cover.write_scene(
        transform=tree_cover.make_transform(180, -16.5, "EPSG:32760"), crs="EPSG:32760"
    )
    status = tree_cover.plan_run(
        imagery,
        "--aoi",
        make_text_writer("a.json", build_polygon_geojson(ring))(tree_cover.directory),
    )
    assert (list(status.tiles), status.tiles_without_imagery) == (["S17W180", "S17E179"], [])


def test_bbox_with_swapped_axes_is_rejected(harness):
    assert "swapped" in harness.run_expecting_input_error(
        harness.write_scene(), "--aoi", "37.4,-118.6,37.5,-118.5"
    )


def make_partial_shapefile_writer(suffix):
    def write_aoi(directory):
        make_file_writer("a.shp")(directory).with_suffix(suffix).unlink()
        return directory / "a.shp"

    return write_aoi


UNORDERED_VERTICES = np.random.default_rng(0).random((20_000, 2)) + np.array([-119, 37])
INVALID_CASES = [
    (lambda _: "1,2,3", "four numbers"),
    (lambda _: "-118,37,-119,38", "west edge"),
    (lambda _: "1,5,2,4", "empty"),
    (lambda _: "367000,4151000,368000,4152000", "not metres"),
    (lambda _: "-100,30,-99,31", "no imagery in the area"),
    (lambda _: "nowhere.gpkg", "does not exist"),
    (lambda _: AOI.buffer(1).wkt, "does not exist"),
    (make_partial_shapefile_writer(".prj"), "add its .prj"),
    (make_partial_shapefile_writer(".shx"), "a.shx"),
    (make_layers_writer("a.gpkg", camps=[AOI.centroid]), "only points"),
    (make_layers_writer("a.gpkg", track=[AOI.boundary]), "only lines"),
    (make_layers_writer("a.gpkg", plots=[AOI], state=[AOI.buffer(1)]), "a.gpkg#plots"),
    (make_layers_writer("a.gpkg", "#farms", plots=[AOI]), "no layer farms, only plots"),
    (make_text_writer("a.json", '{"type": "FeatureCollection", "features": []}'), "no polygons"),
    (
        make_text_writer(
            "a.json", AOI_FRAME.iloc[[0, 0]].to_json().replace('"Feature"', '"feature"', 1)
        ),
        "exactly",
    ),
    (make_text_writer("a.json", build_polygon_geojson(np.flip(AOI.exterior.coords, 1))), "swapped"),
    (
        make_text_writer(
            "a.json", build_polygon_geojson(AOI_FRAME.to_crs(3310).exterior[0].coords)
        ),
        "without their CRS",
    ),
    (
        make_text_writer("a.json", build_polygon_geojson([(0, 0), (1, 1), (2, 2), (0, 0)])),
        "is empty, or lies outside",
    ),
    (make_text_writer("a.json", build_polygon_geojson(UNORDERED_VERTICES)), "out of order"),
    (
        make_text_writer("a.geojson", build_polygon_geojson(AOI.exterior.coords)[:70]),
        "Cannot read the area",
    ),
    (make_text_writer("a.zip", "<html>Sign in</html>"), "Cannot unzip"),
    (make_text_writer("a.parquet", "<html>Sign in</html>"), "Cannot read the area"),
]


@pytest.mark.parametrize(
    ("write_aoi", "message"), INVALID_CASES, ids=[message for _, message in INVALID_CASES]
)
def test_invalid_aoi_is_rejected(tree_cover, write_aoi, message):
    assert message in tree_cover.run_expecting_input_error(
        tree_cover.write_scene(), "--aoi", write_aoi(tree_cover.directory)
    )
