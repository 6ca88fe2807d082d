import numpy as np
import pytest
import shapely

from treecensus.pipeline.catalog.items import encode_json, to_simplified_geojson


@pytest.mark.parametrize("count", [450, 3000])
def test_simplified_geojson_covers_scenes_within_vertex_limit(count):
    corners = np.random.default_rng(0).uniform((150, -30), (179.99, 0), (count, 2))
    scenes = shapely.union_all(shapely.box(*corners.T, *(corners + 0.005).T))
    geometry = shapely.geometry.shape(to_simplified_geojson(scenes))
    assert shapely.get_num_coordinates(geometry) <= 2000
    assert geometry.is_valid
    assert geometry.covers(scenes)
    assert shapely.box(145, -35, 180, 5).covers(geometry)


def test_encode_json_rejects_nan():
    with pytest.raises(ValueError, match="JSON"):
        encode_json({"cover_pct": float("nan")})
