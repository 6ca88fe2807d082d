"""Label files for `evaluate`, `train` and `run --labels`."""

import json
import zipfile

import geopandas
import pytest
import rasterio.transform
import shapely

from testkit.imagery import CRS, write_layers


def get_scene_footprint(harness):
    return shapely.box(
        *rasterio.transform.array_bounds(*harness.bands.shape[1:], harness.transform)
    )


def evaluate_labels(harness, labels, *flags):
    input_flags = "--imagery", harness.write_scene(), "--labels", labels, "--precision", "fp32"
    exit_code, output = harness.cli("evaluate", harness.product, *input_flags, "--json", *flags)
    assert exit_code == 0, output
    return json.JSONDecoder().raw_decode(output)[0], output


def make_label_layers(harness):
    """Return label layers made from the baseline result itself."""
    areas = geopandas.GeoSeries([get_scene_footprint(harness).segmentize(20)], crs=CRS)
    return {"Trees": harness.baseline.shapes.geometry, "AREAS": areas}


def test_labels_in_another_crs_are_repaired_and_reported(harness):
    trees = list(harness.baseline.shapes.geometry)
    x, y = get_scene_footprint(harness).centroid.coords[0]
    bow_tie = shapely.Polygon([(x, y), (x + 12, y + 12), (x + 12, y), (x, y + 12)])
    halves = shapely.MultiPolygon(
        [[[(x, y), (x + 6, y + 6), (x, y + 12)]], [[(x + 12, y), (x + 6, y + 6), (x + 12, y + 12)]]]
    )
    pair = trees[0] | trees[-1]
    valid_shapes = [halves, pair, *trees[1:-1]]
    polygon_3d, collection = shapely.force_3d(trees[1], 900), shapely.GeometryCollection([trees[2]])
    dropped_shapes = [shapely.Polygon(), None, shapely.Point(x, y), trees[3]]
    irregular_shapes = [bow_tie, pair, polygon_3d, collection, *trees[3:-1], *dropped_shapes]

    def save_labels(name, shapes, crs):
        layers = make_label_layers(harness) | {"Trees": geopandas.GeoSeries(shapes, crs=CRS)}
        projected_layers = {layer: frame.to_crs(crs) for layer, frame in layers.items()}
        return write_layers(harness.directory / name, crs, **projected_layers)

    expected, _ = evaluate_labels(harness, save_labels("tidy.gpkg", valid_shapes, CRS))
    result, output = evaluate_labels(
        harness, save_labels("messy.gpkg", irregular_shapes, "EPSG:4326")
    )
    assert expected["iou"] > 0.8
    for name in filter(expected.get, expected):
        assert result[name] == pytest.approx(expected[name], rel=0.01, abs=0.01)
    assert "1 invalid polygons repaired, 3 empty or unsupported geometries skipped" in output
    assert "1 duplicate polygons skipped" in output
    if harness.is_dead_trees:
        result = harness.run_and_export(
            harness.write_scene(), "--labels", harness.directory / "messy.gpkg"
        )
        assert "1 invalid polygons repaired" in result.output


def save_as_zip(directory, layers):
    with zipfile.ZipFile(directory / "Labels.ZIP", "w") as archive:
        for name, frame in layers.items():
            frame.to_file(directory / f"{name}.shp")
            for path in directory.glob(f"{name}.*"):
                archive.write(path, f"my labels/{name}/{path.name}")
                archive.writestr(f"__MACOSX/._{path.name}", "not a Shapefile")
    return [directory / "Labels.ZIP"]


def save_as_two_files(directory, layers):
    layers["Trees"].to_frame().to_parquet(directory / "trees.parquet")
    layers["AREAS"].to_crs(4326).to_file(directory / "plots.geojson")
    return [directory / "trees.parquet", "--areas", directory / "plots.geojson"]


def save_with_extra_layers(directory, layers):
    notes = layers["Trees"].centroid
    path = write_layers(directory / "a.gpkg", **layers, draft=layers["Trees"][:3], notes=notes)
    return [f"{path}#trees"]


@pytest.mark.parametrize("save", [save_as_zip, save_as_two_files, save_with_extra_layers])
def test_alternative_label_formats_are_read(tree_cover, save):
    assert (
        evaluate_labels(tree_cover, *save(tree_cover.directory, make_label_layers(tree_cover)))[0][
            "iou"
        ]
        > 0.99
    )


def translate_off_imagery(frame):
    return frame.translate(-90_000, 90_000)


def test_labels_outside_imagery_are_rejected_before_training(harness):
    layers = {
        name: translate_off_imagery(frame) for name, frame in make_label_layers(harness).items()
    }
    input_flags = (
        "--imagery",
        harness.write_scene(),
        "--labels",
        write_layers(harness.directory / "a.gpkg", **layers),
    )
    for subcommand, flags in (
        ("train", ("--out", harness.directory / "a.safetensors")),
        ("evaluate", ()),
    ):
        exit_code, output = harness.cli(subcommand, harness.product, *input_flags, *flags)
        assert (exit_code, "do not overlap the imagery" in output) == (2, True)
    assert {path.name for path in harness.directory.iterdir()} == {"in", "a.gpkg"}
    if harness.is_dead_trees:
        assert "do not overlap this run's imagery" in harness.run_expecting_input_error(
            *input_flags[1:]
        )


INVALID_CASES = {
    "all outside its labelled areas": lambda trees, areas: {
        "trees": translate_off_imagery(trees),
        "areas": areas,
    },
    "--areas": lambda trees, _: {"trees": trees},
    "polygons, not points": lambda trees, areas: {"trees": trees.centroid, "areas": areas},
    "a.gpkg#new": lambda trees, areas: {"new": trees, "old": trees, "areas": areas},
}


@pytest.mark.parametrize("message", INVALID_CASES)
def test_invalid_labels_are_rejected(dead_trees, message):
    labels = write_layers(
        dead_trees.directory / "a.gpkg",
        **INVALID_CASES[message](*make_label_layers(dead_trees).values()),
    )
    assert message in dead_trees.run_expecting_input_error(
        dead_trees.write_scene(), "--labels", labels
    )
