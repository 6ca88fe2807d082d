"""Input files that the documentation refers to, from one synthetic landscape in Yosemite."""

import shutil
import zipfile

import geopandas
import numpy as np
import pandas as pd
import shapely

from testkit.imagery import CRS, make_centred_transform, shift_transform, write_scene
from testkit.programs import ROOT
from treecensus import fire
from treecensus.cli.demo.ancillary import DemoLayerWriter, write_forest_layers
from treecensus.geo.grid.pixel_grid import PixelGrid

TRANSFORM = make_centred_transform(-119.55, 37.65)
IMAGERY_DIRECTORIES = {
    2018: ["naip-2018"],
    2020: [
        *("naip", "naip-2020", "my-naip", "scenes", "mosaics"),
        *("naip-dead-trees/val/images", "naip-canopy/val/images"),
    ],
}


def write_docs_inputs(directory, landscape):
    for year, names in IMAGERY_DIRECTORIES.items():
        for name in names:
            write_scene(directory / name / f"scene_{year}0715.tif", landscape.bands, TRANSFORM)
    grid = PixelGrid.from_origin(CRS, TRANSFORM.a, TRANSFORM.c, TRANSFORM.f)
    files = DemoLayerWriter(directory / "layers", landscape, grid)
    layers = write_forest_layers(files)
    stems = shapely.points(np.array(TRANSFORM * landscape.dead_px.T).T)
    _write_references(directory, files, layers, stems)
    _write_trees(directory, stems)
    _write_bucket(directory / "my-bucket", files, layers)
    shutil.copytree(ROOT / "examples", directory / "examples")
    for name in ("africa.yaml", "california.yaml"):
        shutil.copy(ROOT / "examples" / name, directory)
    write_scene(
        directory / "cover.tif",
        np.full((1, 900, 900), 10, np.uint8),
        shift_transform(TRANSFORM, -99, -99),
    )


def _write_references(directory, files, layers, stems):
    shutil.copy(layers["zones"], directory / "zones.gpkg")
    geopandas.read_file(layers["analysis"]["fires"]).to_file(directory / "fires.shp")
    (directory / "lidar").mkdir()
    shutil.copy(
        files.write_raster("heights", 15 * files.landscape.canopy[::2, ::2]), directory / "lidar"
    )
    squares = [shapely.box(x, y, x + 0.3, y + 0.45) for x in (0, 0.33, 0.66) for y in (0, 0.5)]
    areas = geopandas.read_file(files.write_shapes("areas", squares))
    for name in ("labels.gpkg", "naip-dead-trees/val/labels.gpkg", "naip-canopy/val/labels.gpkg"):
        geopandas.GeoSeries(shapely.buffer(stems, 3), crs=CRS).to_file(
            directory / name, layer="crowns"
        )
        areas.to_file(directory / name, layer="areas")
    points = geopandas.GeoSeries(stems, crs=CRS).to_crs(4326)
    pd.DataFrame({"longitude": points.x, "latitude": points.y}).to_csv(directory / "snags.csv")


def _write_trees(directory, stems):
    trees = fire.example(1500)
    trees.to_csv(directory / "trees.csv", index=False)
    fire_table = trees.assign(fire=np.arange(len(trees)) % 3).drop(columns=["x", "y"])
    fire_table.to_csv(directory / "ftm_subset_yr1.csv", index=False)
    x, y = shapely.get_coordinates(stems[0]).T + np.random.default_rng(0).random((2, 200)) * 40
    trees[:200].assign(x=x, y=y).to_csv(directory / "stems.csv", index=False)


def _write_bucket(bucket, files, layers):
    (inputs := bucket / "inputs/hansen").mkdir(parents=True)
    inputs, analysis = inputs.parent, layers["analysis"]
    outline = geopandas.read_file(files.write_shapes("outline", [shapely.box(0, 0, 1, 1)])).to_crs(
        4326
    )
    outline.to_file(inputs / "california.geojson")
    for source, name in (
        (ROOT / "examples/california.yaml", "california.yaml"),
        (layers["zones"], "national-forests.gpkg"),
        (analysis["fires"], "fire-perimeters.gpkg"),
        (analysis["forest_types"], "forest-type-groups.tif"),
        (analysis["live_trees"], "live-trees-2011.tif"),
        (analysis["hansen"], "hansen/lossyear.tif"),
    ):
        shutil.copy(source, inputs / name)
    database, surveys = files.directory / "surveys.gdb", geopandas.read_file(analysis["surveys"])
    surveys = surveys.astype({"year": "int32", "dca_code": "int32"})
    points = surveys.set_geometry(surveys.centroid).assign(dca_code=np.int32(50003))
    for name, layer in (("areas", surveys), ("points", points)):
        layer.to_file(database, layer=name, driver="OpenFileGDB")
    with zipfile.ZipFile(inputs / "aerial-surveys.gdb.zip", "w") as archive:
        for file in database.iterdir():
            archive.write(file, file.relative_to(files.directory))


def label_sample(path):
    """Fill in a validation sample with arbitrary labels, as a user would."""
    for name in geopandas.list_layers(path)["name"]:
        units = geopandas.read_file(path, layer=name)
        if len(units):
            values = np.arange(len(units)) % 3
            labels = {
                "points": {"label": np.where(values, "no", "yes")},
                "plots": {"count": values},
            }
            units.assign(**labels[name]).to_file(path, layer=name)


def label_patches(path):
    areas = geopandas.read_file(path, layer="areas")
    areas.assign(done=True).to_file(path, layer="areas")
    areas.representative_point().buffer(3).to_file(path, layer="crowns")
