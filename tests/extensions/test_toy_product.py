import morecantile
import numpy as np
import pytest
import rasterio
import yaml

import tests.extensions.toy_source  # noqa: F401
import treecensus
from testkit.imagery import SHAPE, make_centred_transform, write_scene
from testkit.services import serve_in_thread
from tests.extensions.toy_architecture import write_toy_model
from tests.extensions.toy_product import TOY_PRODUCT
from treecensus.errors import InputError
from treecensus.products.registry import PRODUCTS, register_product
from treecensus.runners.argo.generate import render_templates


@pytest.fixture(scope="module", autouse=True)
def registered_product():
    register_product(TOY_PRODUCT)
    yield
    del PRODUCTS[TOY_PRODUCT.name]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("model") / "toy.safetensors", TOY_PRODUCT.name)


@pytest.fixture(scope="module")
def store(registered_product, model_path, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for name in ("a", "b"):
        treecensus.run("toy-height", imagery="toy", model=model_path, store=store, name=name)
    return store


def export_heights(store, path):
    treecensus.export("height", path, store, "a")
    with rasterio.open(path) as raster:
        assert (raster.dtypes, raster.descriptions) == (("float32",), ("height_m",))
        return raster.read(1), raster.lnglat()


def test_plan_lists_the_product_steps(model_path, tmp_path):
    status = treecensus.plan(
        "toy-height", imagery="toy", model=model_path, store=tmp_path, name="a"
    )
    (tile,) = status.tiles.values()
    assert (status.state, list(tile.steps)) == ("planned", ["mosaic", "infer", "measure"])
    assert status.estimate.cpu_hours > 0


def test_exported_float_raster_matches_the_totals(store, tmp_path):
    heights, _ = export_heights(store, tmp_path / "height.tif")
    totals = treecensus.status(store, "a").totals
    assert np.isfinite(heights).sum() == 128**2
    assert len(np.unique(heights)) > 256
    assert totals["observed_ha"] == pytest.approx(128**2 * 0.36 / 10_000)
    assert totals["volume_m3"] == pytest.approx(np.nansum(heights) * 0.36, rel=1e-4)
    assert (treecensus.verify(store).problems, treecensus.prune(store).files) == ([], {})


def test_export_joins_float_rasters_across_a_tile_border(model_path, tmp_path):
    pixels = np.random.default_rng(0).integers(1, 255, (4, *SHAPE), np.uint8)
    results = []
    for longitude, tile_count in ((-118.5, 1), (-118, 2)):
        directory = tmp_path / str(tile_count)
        transform = make_centred_transform(longitude, 37.5)
        write_scene(scene := directory / "a_20200715.tif", pixels, transform)
        status = treecensus.run(
            "toy-height", imagery=scene, model=model_path, store=directory / "store", name="a"
        )
        assert len(status.tiles) == tile_count
        heights, _ = export_heights(directory / "store", directory / "height.tif")
        results.append(heights[np.isfinite(heights)])
    np.testing.assert_allclose(*results, atol=1e-5)


def test_generic_report_has_totals_coverage_and_provenance(store, tmp_path):
    report = treecensus.write_report(tmp_path / "report.html", store, "a")
    page = (tmp_path / "report.html").read_text()
    for expected in ("Volume", "All of the area was observed.", "a (toy-height), plan"):
        assert expected in page
    assert report.missing == {}
    assert "volume_m3" in (tmp_path / "report-tables/totals.csv").read_text()


def test_server_returns_the_run_and_a_map_tile(store, tmp_path):
    _, centre = export_heights(store, tmp_path / "height.tif")
    x, y, z = morecantile.tms.get("WebMercatorQuad").tile(*centre, 17)
    with serve_in_thread(store) as server:
        response = server.get(f"/api/runs/a/layers/height/{z}/{x}/{y}.png")
        run = server.get("/api/runs/a").json()
    assert (response.status_code, response.content[1:4]) == (200, b"PNG")
    assert (run["product"], run["state"]) == ("toy-height", "complete")
    assert [layer["title"] for layer in run["results"]["layers"]] == ["Height"]


def test_workflow_templates_include_the_product():
    files = render_templates()
    templates = yaml.safe_load(files["treecensus-toy-height-tiles.yaml"])["spec"]["templates"]
    assert {"mosaic", "infer", "measure"} <= {template["name"] for template in templates}
    assert "kind: WorkflowTemplate" in files["treecensus-toy-height.yaml"]
    assert "toy-height" not in files["treecensus-train.yaml"]


def test_unsupported_commands_raise_input_error(store, tmp_path):
    output_path = tmp_path / "out.gpkg"
    commands = {
        "train": lambda: treecensus.train("toy-height"),
        "evaluate": lambda: treecensus.evaluate("toy-height"),
        "validate": lambda: treecensus.validate("heights", output_path, store, "a"),
        "sample": lambda: treecensus.sample(output_path, store, "a"),
        "estimate": lambda: treecensus.estimate(output_path, store, "a"),
        "suggest": lambda: treecensus.suggest(output_path, store, "a"),
        "change": lambda: treecensus.measure_change(tmp_path, store, ["a", "b"]),
    }
    for name, command in commands.items():
        with pytest.raises(InputError, match=f"toy-height does not support `treecensus {name}`"):
            command()
    assert not list(tmp_path.iterdir())


def test_run_without_model_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="toy-height has no bundled model"):
        treecensus.run("toy-height", imagery="toy", store=tmp_path, name="a")
