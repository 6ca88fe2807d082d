import geopandas
import shapely

from treecensus.io.vector.polygons import read_polygons

SQUARES = [shapely.box(west, 37, west + 0.1, 37.1) for west in (-120, -119, -118)]


def test_read_polygons_aligns_fields_and_filters_by_bounds(tmp_path):
    shapes = [SQUARES[0], None, SQUARES[1].boundary, *SQUARES[1:]]
    frame = geopandas.GeoDataFrame({"name": list("abcde")}, geometry=shapes, crs=4326)
    frame.to_crs(3310).to_file(path := str(tmp_path / "a.gpkg"))
    assert list(read_polygons(path, "file", fields=True).fields["name"]) == ["a", "d", "e"]
    filtered_layer = read_polygons(path, "file", fields=True, bounds=(-119.2, 36, -118.5, 38))
    assert list(filtered_layer.fields["name"]) == ["d"]
    assert filtered_layer.to_crs("EPSG:4326")[0].equals_exact(SQUARES[1], 1e-7)
