import json

import geopandas
import pandas as pd
import pyogrio
import pytest
import s3fs
import shapely
from rio_cogeo.cogeo import cog_validate

from testkit.imagery import write_layers, write_scene
from testkit.results import compute_iou, read_exported_crowns, run_dead_trees


def read_csv(path):
    table = pd.read_csv(path)
    return geopandas.GeoDataFrame(table, geometry=shapely.from_wkt(table.geometry), crs=4326)


READERS = {
    "a.gpkg": geopandas.read_file,
    "a.GeoJSON": geopandas.read_file,
    "a.parquet": geopandas.read_parquet,
    "a.csv": read_csv,
}


def export_layer(cli, status, layer, output_path):
    assert cli("export", layer, output_path, "--store", status.store, "--name", status.name)[0] == 0
    return output_path


@pytest.mark.parametrize("name", READERS)
def test_export_crowns_is_identical_in_every_format(cli, clean_run, tmp_path, name):
    crowns, expected = (
        READERS[name](export_layer(cli, clean_run, "crowns", tmp_path / "new" / name)),
        read_exported_crowns(clean_run),
    )
    assert crowns.is_valid.all()
    assert compute_iou(expected, crowns) > 0.9999
    for column in ("id", "stage", "area_m2", "eccentricity"):
        assert crowns[column].tolist() == expected[column].tolist()


@pytest.mark.parametrize("name", READERS)
def test_export_without_crowns_writes_empty_file(cli, landscape, tmp_path, name):
    status = run_dead_trees(
        write_scene(tmp_path / "a.tif", landscape.bands[:, :64, :64]), tmp_path, min_area_m2=1e6
    )
    assert READERS[name](export_layer(cli, status, "crowns", tmp_path / name)).empty


def test_export_to_geopackage_preserves_other_layers(cli, clean_run, tmp_path):
    path = write_layers(tmp_path / "a.gpkg", fieldwork=[shapely.box(0, 0, 1, 1)])
    export_layer(cli, clean_run, "crowns", export_layer(cli, clean_run, "crowns", path))
    counts = {
        name: pyogrio.read_info(path, layer=name)["features"]
        for name, _ in pyogrio.list_layers(path)
    }
    assert counts == {"fieldwork": 1, "crowns": clean_run.totals["dead_trees"]}


def test_export_to_csv_escapes_formula_in_scene_name(cli, landscape, tmp_path):
    status = run_dead_trees(write_scene(tmp_path / "=1+1.tif", landscape.bands), tmp_path)
    assert set(read_csv(export_layer(cli, status, "crowns", tmp_path / "a.csv")).scene) == {"'=1+1"}


def test_export_writes_grid_as_cog_and_totals_as_json(cli, clean_run, tmp_path, bucket):
    assert cog_validate(
        export_layer(cli, clean_run, "brown-pct-100m", tmp_path / "a.tif"), strict=True, quiet=True
    )[0]
    totals = json.loads(
        s3fs.S3FileSystem().cat(export_layer(cli, clean_run, "totals", f"{bucket}/totals.json"))
    )
    assert totals == [{"tile": tile} | clean_run.totals for tile in ("all", "N37W119")]
