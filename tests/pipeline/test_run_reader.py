import numpy as np
import pytest
import shapely

from testkit.imagery import make_centred_transform, warp_bands, write_scene
from testkit.results import read_exported_crowns, run_dead_trees
from treecensus.cli.demo.landscape import generate_landscape
from treecensus.geo.grid.vectorize import compute_masked_areas
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.io.vector import geoparquet
from treecensus.pipeline.run_reader import RunReader
from treecensus.products.registry import open_run


def test_areas_within_counts_partial_pixels():
    mask = np.random.default_rng(0).random((6, 9)) < 0.5
    shapes = shapely.box([0, 10.5, 50], [0, 21, 50], [99, 13, 51], [99, 23, 51])
    expected = [mask.sum(), (mask[1:3, :3] * [0.5, 1, 1]).sum(), 0]
    assert compute_masked_areas(shapes, mask, PixelWindow(10, 20, 19, 26)).tolist() == expected


def test_read_crowns_matches_export_across_utm_zone_border(tmp_path, monkeypatch):
    monkeypatch.setattr(geoparquet, "ROWS_PER_GROUP", 2)
    bands, west_crs = generate_landscape(480, 640, seed=1).bands, "EPSG:26910"
    transform = make_centred_transform(-120, 38.5, west_crs)
    write_scene(tmp_path / "images/west.tif", bands[..., :420], transform, west_crs)
    east_bands, east_transform = warp_bands(bands, transform, west_crs, "EPSG:26911", 0.6)
    write_scene(tmp_path / "images/east.tif", east_bands, east_transform, nodata=0)
    write_scene(tmp_path / "images/far.tif", bands[:, :64, :64])
    status = run_dead_trees(tmp_path / "images", tmp_path)
    exported_crowns = read_exported_crowns(status)
    centroids = shapely.points(exported_crowns["longitude"], exported_crowns["latitude"])
    opened_paths, original_open = [], Store.open

    with RasterPool() as pool:
        reader = RunReader(*open_run(status.store, status.name), pool)
        monkeypatch.setattr(
            Store, "open", lambda *args: opened_paths.append(args[1]) or original_open(*args)
        )
        for radius in (0.0005, 0.001, 0.01):
            area = shapely.Point(-120, 38.5).buffer(radius)
            crowns = reader.read_crowns(area, ["geometry"], exported_crowns.crs.to_wkt())
            expected = exported_crowns[shapely.intersects(area, centroids)].set_index("id")
            assert sorted(crowns["id"].to_pylist()) == sorted(expected.index)
            outlines = expected.geometry[crowns["id"].to_pylist()]
            assert shapely.equals_exact(
                geoparquet.decode_geometries(crowns), outlines.values, 1e-3
            ).all()
        observed_fractions, _ = reader.compute_fractions(
            shapely.buffer(shapely.points([(-120, 38.5), (-120, 38.6)]), 5e-4)
        )

    assert len(expected) > 10
    assert observed_fractions.tolist() == pytest.approx([1, 0], abs=2e-3)
    assert {path.split("/")[2] for path in opened_paths} == {"N38W120", "N38W121"}
