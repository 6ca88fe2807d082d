"""The product registry, and lookup of a run's product."""

from os import PathLike, fspath

from treecensus.errors import InputError
from treecensus.pipeline.plan import Run
from treecensus.products.base import Product
from treecensus.products.dead_trees.pipeline import DEAD_TREES
from treecensus.products.tree_cover.pipeline import TREE_COVER

PRODUCTS: dict[str, Product] = {}


def register_product(product: Product) -> None:
    """Make `product` available by name to the commands, runners and server of this process."""
    if PRODUCTS.setdefault(product.name, product) is not product:
        raise ValueError(f"A product named {product.name} is already registered.")


register_product(DEAD_TREES)
register_product(TREE_COVER)


def get_product(name: str) -> Product:
    if name not in PRODUCTS:
        raise InputError(f"Unknown product {name}. Available products: {', '.join(PRODUCTS)}.")
    return PRODUCTS[name]


def get_run_product(run: Run) -> Product:
    return get_product(run.plan.product).truncate_steps(run.plan.until)


def open_run(store: str | PathLike[str], name: str) -> tuple[Product, Run]:
    """Return a run's product, truncated to the planned steps, and its current plan."""
    planned_run = Run.open(fspath(store), name)
    return get_run_product(planned_run), planned_run
