"""Fixtures for CLI tests of inputs known to break other geospatial tools."""

import pytest

from testkit.mapping import PRODUCTS, ProductHarness


@pytest.fixture(scope="session")
def _baseline_cache(tmp_path_factory):
    return {"folder": tmp_path_factory.mktemp("pitfalls")}


@pytest.fixture(params=PRODUCTS)
def harness(request, cli, tmp_path, _baseline_cache):
    return ProductHarness(request.param, cli, tmp_path, _baseline_cache)


@pytest.fixture
def dead_trees(cli, tmp_path, _baseline_cache):
    return ProductHarness("dead-trees", cli, tmp_path, _baseline_cache)


@pytest.fixture
def tree_cover(cli, tmp_path, _baseline_cache):
    """Harness of the faster product, for behaviour that both products share."""
    return ProductHarness("tree-cover", cli, tmp_path, _baseline_cache)
