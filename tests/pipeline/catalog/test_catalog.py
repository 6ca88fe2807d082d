import hashlib
import json
import shutil
from pathlib import Path

import geopandas
import numpy as np
import pyarrow.parquet as pq
import pystac
import pytest
import rasterio
import shapely
from pystac.validation import JsonSchemaSTACValidator
from rio_cogeo.cogeo import cog_validate
from stac_geoparquet.arrow import stac_table_to_items

import treecensus
from testkit.imagery import make_centred_transform, shift_transform, write_layers, write_scene
from testkit.results import read_exported_crowns, run_dead_trees

CRS = "EPSG:32760"


@pytest.fixture(scope="module")
def store(landscape, tmp_path_factory):
    """A relocated store whose run crosses the antimeridian and has every type of item."""
    directory, transform = (
        tmp_path_factory.mktemp("catalog"),
        make_centred_transform(180, -16.5, CRS),
    )
    imagery = write_scene(directory / "a_20200715.tif", np.tile(landscape.bands, 2), transform, CRS)
    landcover = write_scene(
        directory / "cover.tif",
        np.full((1, 800, 1600), 10, np.uint8),
        shift_transform(transform, -99, -99),
        CRS,
    )
    plot = shapely.box(transform.c, transform.f - 99, transform.c + 99, transform.f)
    labels = write_layers(
        directory / "labels.gpkg", CRS, trees=[plot.centroid.buffer(3)], areas=[plot]
    )
    run_dead_trees(imagery, directory, landcover=landcover, labels=labels, copy_imagery=True)
    run_dead_trees(imagery, directory, "other")
    return Path(shutil.move(directory / "store", directory / "moved"))


@pytest.fixture(scope="module")
def items(store):
    return list(
        pystac.Catalog.from_file(store / "catalog.json").get_child("run").get_items(recursive=True)
    )


def read_documents(store):
    paths = [
        store / "catalog.json",
        *store.glob("runs/*/collection.json"),
        *store.glob("runs/*/*/*.json"),
    ]
    return [json.loads(path.read_text()) for path in paths]


def get_stac_type(document):
    return pystac.STACObjectType(document["type"])


def test_documents_are_valid_core_stac(store):
    validator = JsonSchemaSTACValidator()
    assert len(read_documents(store)) > 30
    for document in read_documents(store):
        assert document["stac_version"] == "1.1.0"
        validator.validate_core(document, get_stac_type(document), "1.1.0")


def test_documents_are_valid_against_extension_schemas(store, data_directory):
    validator = JsonSchemaSTACValidator()
    for path in (data_directory / "replies/schemas").iterdir():
        schema = json.loads(path.read_text())
        validator.schema_cache[schema["$id"].rstrip("#")] = schema
    extension_names = set()
    for document in read_documents(store):
        for extension in document.get("stac_extensions", []):
            validator.validate_extension(document, get_stac_type(document), "1.1.0", extension)
            extension_names.add(extension.split("/")[3])
    assert extension_names == {"file", "mlm", "processing", "projection", "table"}


def test_runs_and_steps_are_collections(store, items):
    assert [
        child.id for child in pystac.Catalog.from_file(store / "catalog.json").get_children()
    ] == ["other", "run"]
    parts = sorted(item.collection_id.removeprefix("run:") for item in items)
    assert parts == sorted(
        ["scenes", "model", "summarize", *["ancillary", "mosaic", "infer", "postprocess"] * 2]
    )


def test_summary_lineage_reaches_every_input(items):
    def collect_ancestors(item):
        sources = [
            pystac.Item.from_file(link.absolute_href) for link in item.get_links("derived_from")
        ]
        return {item.id}.union(*map(collect_ancestors, sources))

    (summary,) = (item for item in items if item.collection_id == "run:summarize")
    assert collect_ancestors(summary) == {item.id for item in items}
    assert summary.bbox[0] > 179.99 > -179.99 > summary.bbox[2]
    assert summary.properties["processing:software"]["treecensus"]
    assert "laea" in summary.properties["treecensus:parameters"]["equal_area_crs"]


def test_stored_assets_match_checksum_and_size(store, items):
    assets = [
        asset for item in items for asset in item.assets.values() if asset.href.startswith(".")
    ]
    assert len(assets) > 25
    for asset in [
        *assets,
        pystac.Collection.from_file(store / "runs/run/collection.json").assets["index"],
    ]:
        content = Path(asset.get_absolute_href()).read_bytes()
        assert asset.extra_fields["file:checksum"] == "1220" + hashlib.sha256(content).hexdigest()
        assert asset.extra_fields["file:size"] == len(content)


def test_rasters_are_cogs_matching_item_metadata(items):
    rasters = [
        a for item in items for a in item.assets.values() if "treecensus:layer" in a.extra_fields
    ]
    overview_count = 0
    for asset in rasters:
        assert cog_validate(asset.get_absolute_href(), strict=True, quiet=True) == (True, [], [])
        with rasterio.open(asset.get_absolute_href()) as dataset:
            assert dataset.nodata == asset.extra_fields["nodata"]
            assert list(dataset.shape) == asset.extra_fields["proj:shape"]
            assert list(dataset.transform[:6]) == asset.extra_fields["proj:transform"]
            assert rasterio.enums.ColorInterp.alpha not in dataset.colorinterp
            overview_count += bool(dataset.overviews(1))
    assert overview_count >= 3


def test_index_lists_every_item_with_resolvable_hrefs(store, items):
    (index,) = (store / "runs/run").glob("items-*.parquet")
    assert sorted(geopandas.read_parquet(index).id) == sorted(item.id for item in items)
    for item in stac_table_to_items(pq.read_table(index)):
        assert all(
            (index.parent / asset["href"]).exists() for asset in item["assets"].values() if asset
        )


def test_relocated_store_can_export(store):
    status = treecensus.status(store, "run")
    assert len(read_exported_crowns(status)) == status.totals["dead_trees"] > 0
