"""A read that fails mid-file is retried or fails its tile; it never returns zeros."""

from itertools import count

import pytest

import treecensus

TILED_OPTIONS = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate"}


@pytest.fixture
def search_arguments(harness, provider):
    """CLI arguments of a STAC search for the scene, whose pixels mostly lie past the header."""
    provider.requires_signature = False
    provider.add_raster(harness.write_scene(**TILED_OPTIONS))
    return f"{provider.url}/collections/naip", "--aoi", "-119,37,-118,38"


@pytest.mark.parametrize("status", [503, 403])
def test_transient_http_error_is_retried(harness, provider, search_arguments, status):
    attempts = count()
    provider.inject_fault = lambda _, start: status if start and not next(attempts) else None
    harness.run_and_export(*search_arguments).assert_same(harness.baseline)
    assert next(attempts) > 1


def test_persistent_http_error_fails_without_writing_rasters(harness, provider, search_arguments):
    provider.inject_fault = lambda _, start: 403 if start else None
    exit_code, output = harness.run_command("run", *search_arguments)
    assert (exit_code, "Could not read" in output) == (1, True)
    assert not list(harness.store.rglob("*.tif"))


def test_truncated_file_fails_only_its_tile(harness):
    harness.write_scene("whole.tif", **TILED_OPTIONS)
    truncated_path = harness.write_scene(
        "cut.tif", transform=harness.make_transform(-117.5, 37.5), **TILED_OPTIONS
    )
    truncated_path.write_bytes(truncated_path.read_bytes()[: truncated_path.stat().st_size // 3])
    exit_code, output = harness.run_command("run", truncated_path.parent)
    assert (exit_code, "N37W118 failed: Could not read" in output) == (1, True)
    status = treecensus.status(harness.store, "run")
    assert (status.state, status.totals["observed_ha"]) == ("partial", harness.baseline.observed_ha)
