"""A rerun with a different model or parameter replaces the results and can remove detections."""

import pystac

from testkit.results import snapshot_mtimes
from treecensus.models.serialization import dump_model, load_model
from treecensus.products.registry import PRODUCTS


def test_rerun_with_new_model_can_remove_all_detections(harness):
    card, network = load_model(PRODUCTS[harness.product].bundled_model.read_bytes(), "bundled")
    network.head.bias.data -= 1000
    (model_path := harness.directory / "blind.safetensors").write_bytes(dump_model(card, network))
    first = harness.run_and_export(imagery := harness.write_scene(), name="run")
    original_mtimes = {
        path: mtime
        for path, mtime in snapshot_mtimes(harness.store / "data").items()
        if path.is_file()
    }
    second = harness.run_and_export(imagery, "--model", model_path, name="run")
    assert (len(second.shapes), second.canopy_ha, second.observed_ha) == (0, 0, first.observed_ha)
    assert second.status.items["mosaic"] == first.status.items["mosaic"]
    items = pystac.Catalog.from_file(harness.store / "catalog.json").get_items(recursive=True)
    assert {item.id for item in items} == {id for ids in second.status.items.values() for id in ids}
    assert original_mtimes.items() <= snapshot_mtimes(harness.store / "data").items()
    harness.run_and_export(imagery, name="run").assert_same(harness.baseline)


def test_rerun_with_higher_threshold_removes_some_detections(harness):
    first = harness.run_and_export(imagery := harness.write_scene(), name="run")
    (config := harness.directory / "strict.yaml").write_text("min_confidence: 0.95")
    second = harness.run_and_export(imagery, "--config", config, name="run")
    assert 0 < second.canopy_ha < 0.95 * first.canopy_ha
    assert second.shapes.area.sum() < 0.95 * first.shapes.area.sum()
