"""Commands that train, evaluate and describe models."""

import json
from typing import Annotated

from typer import Context, Option

import treecensus
from treecensus.cli import display, options

_DATASET_OPTIONS = "imagery labels areas chm min_height_m merge_touching bands scale"
_COMPUTE_OPTIONS = "device precision threads"


def describe_networks() -> str:
    from treecensus.models.registry import describe_presets

    return describe_presets()


def train(
    context: Context,
    product: options.Product,
    imagery: options.Files = None,
    labels: options.Labels = None,
    out: Annotated[str | None, Option(help="The .safetensors file to write.")] = None,
    areas: options.Areas = None,
    chm: options.Chm = None,
    min_height_m: options.MinHeight = None,
    control: Annotated[
        list[str] | None, Option(help="Imagery without any crowns; repeatable.")
    ] = None,
    network: str | None = None,
    init: Annotated[str | None, Option(help="A model file to fine-tune, or `bundled`.")] = None,
    steps: Annotated[int | None, Option(help="The number of training steps (batches).")] = None,
    merge_touching: options.MergeTouching = None,
    overwrite: Annotated[
        bool | None, Option("--overwrite", help="Replace another model or file at --out.")
    ] = None,
    config: options.Config = None,
    bands: options.Bands = None,
    scale: options.Scale = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Train a model. Repeating the command resumes an interrupted training."""
    settings = options.get_values(context, f"{_DATASET_OPTIONS} out network init steps overwrite")
    settings["controls"] = [{"imagery": source} for source in control] if control else None
    settings["compute"] = options.get_values(context, _COMPUTE_OPTIONS)
    with display.track_progress("train") as on_progress:
        card = treecensus.train(product, config, on_progress=on_progress, **settings)
    display.print_scores(card)


def evaluate(
    context: Context,
    product: options.Product,
    imagery: options.Files = None,
    labels: options.Labels = None,
    areas: options.Areas = None,
    chm: options.Chm = None,
    min_height_m: options.MinHeight = None,
    model: options.Model = None,
    forest_model: options.ForestModel = None,
    mask: Annotated[
        str | None,
        Option(
            help="Score this tree mask instead of a model.", rich_help_panel=options.PRODUCT_PANEL
        ),
    ] = None,
    crowns: Annotated[
        str | None, Option(help="Score this file of crowns instead of a model.")
    ] = None,
    merge_touching: options.MergeTouching = None,
    config: options.Config = None,
    bands: options.Bands = None,
    scale: options.Scale = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Score a model, or exported crowns or a mask, against labels."""
    settings = options.get_values(context, f"{_DATASET_OPTIONS} model forest_model mask crowns")
    scores = treecensus.evaluate(
        product, config, compute=options.get_values(context, _COMPUTE_OPTIONS), **settings
    )
    if as_json:
        display.stdout.print(json.dumps(scores, indent=1))
        return
    display.print_statistics(scores)
    if bias := scores.get("bias_pct"):
        from treecensus.products.registry import get_product

        quantity = get_product(product).bias_quantity
        display.stdout.print(
            f"The {quantity} is {abs(bias):.1f} % too {'low' if bias > 0 else 'high'}."
        )


def card(product: options.Product, model: options.Model = None) -> None:
    """Print a model's input requirements, training data and scores."""
    display.stdout.print(treecensus.model_card(product, model).model_dump_json(indent=1))
