from dataclasses import replace

import pytest

from treecensus.cli import options
from treecensus.products.registry import PRODUCTS, register_product


def test_cli_help_lists_the_registered_products():
    assert sorted(PRODUCTS) == options._PRODUCT_NAMES


def test_register_product_rejects_a_duplicate_name():
    with pytest.raises(ValueError, match="dead-trees is already registered"):
        register_product(replace(PRODUCTS["dead-trees"]))
