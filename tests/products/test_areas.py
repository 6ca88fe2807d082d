"""Areas are ellipsoidal, even where the UTM scale error is largest."""

import numpy as np
import pytest
import shapely
from pyproj import Geod

from testkit.planted import (
    make_transform_around,
    read_exported_table,
    run_with_stub_crowns,
    run_with_stub_mask,
    transform_point,
    write_features,
)
from testkit.results import read_exported_grid


def compute_geodesic_ha(shape, crs):
    lonlat = shapely.transform(
        shape, lambda x, y: transform_point(x, y, crs, 4326), interleaved=False
    )
    return abs(Geod(ellps="WGS84").geometry_area_perimeter(lonlat)[0]) / 1e4


@pytest.mark.parametrize(
    ("longitude", "latitude", "crs"),
    [(11.9, 0.01, "EPSG:32632"), (147.3, -35.01, "EPSG:32755"), (15.1, 60.01, "EPSG:32633")],
)
@pytest.mark.parametrize("product", ["tree-cover", "dead-trees"])
def test_areas_are_geodesic(tmp_path, product, longitude, latitude, crs):
    pixel_m = 1 if product == "tree-cover" else 0.6
    mask = np.tile(np.pad(np.ones((10, 10), np.uint8), 10), (20, 20))
    transform, side_m = (
        make_transform_around(longitude, latitude, crs, mask.shape, pixel_m),
        600 * pixel_m,
    )
    scene_polygon = shapely.box(
        transform.c, transform.f - side_m, transform.c + side_m, transform.f
    )
    stand = scene_polygon.centroid.buffer(side_m / 3)
    zones = write_features(tmp_path / "stand.gpkg", [stand], crs)
    if product == "tree-cover":
        status, column = (
            run_with_stub_mask(tmp_path, mask, transform, crs, zones=zones),
            "tree_cover_ha",
        )
    else:
        status, column = (
            run_with_stub_crowns(tmp_path, mask, True, transform, crs, zones=zones),
            "dead_canopy_ha",
        )
    table, scene_ha = (
        read_exported_table(status, "zones", "zone"),
        compute_geodesic_ha(scene_polygon, crs),
    )
    assert scene_ha != pytest.approx(scene_polygon.area / 1e4, rel=7e-4)
    assert status.totals["observed_ha"] == pytest.approx(scene_ha, rel=5e-5)
    assert status.totals[column] == pytest.approx(scene_ha / 9, rel=1e-4)
    assert read_exported_grid(status, "observed-area-30m")[0].sum() == pytest.approx(
        scene_ha * 1e4, rel=5e-5
    )
    assert table.zone_ha["1"] == pytest.approx(compute_geodesic_ha(stand, crs), rel=5e-5)
    assert table.observed_ha["1"] == pytest.approx(compute_geodesic_ha(stand, crs), rel=1e-3)
