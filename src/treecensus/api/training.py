"""Public API for training, evaluating and describing models."""

from os import fspath
from typing import Any

from treecensus.config import list_input_urls, load_config
from treecensus.io.raster.reader import share_open_files
from treecensus.models.card import ModelCard
from treecensus.pipeline.context import ProgressCallback
from treecensus.products.registry import get_product
from treecensus.runtime import isolate_call
from treecensus.typing import PathOrUrl


@isolate_call
@share_open_files()
def train(
    product: str,
    config: PathOrUrl | None = None,
    *,
    on_progress: ProgressCallback = lambda *_: None,
    **settings: Any,
) -> ModelCard:
    """Train a model, or resume an identical training run, and return its model card."""
    from treecensus.training.loop import train_model

    definition = get_product(product)
    task_class = definition.load_required(definition.load_training_task, "train")
    train_config = load_config(definition.train_config_class, config, settings)
    initial_model = definition.read_model(train_config.init)[0] if train_config.init else None
    bundled = definition.bundled_model if train_config.init == "bundled" else None
    inputs = list_input_urls(train_config, config, bundled)
    return train_model(
        definition.name,
        task_class,
        definition.input_spec,
        initial_model,
        train_config,
        on_progress,
        inputs,
    )


@isolate_call
@share_open_files()
def evaluate(
    product: str, config: PathOrUrl | None = None, **settings: Any
) -> dict[str, float | None]:
    """Score a model, or an exported file of `crowns` or tree `mask`, against labels."""
    from treecensus.training.loop import evaluate_model

    definition = get_product(product)
    task_class = definition.load_required(definition.load_training_task, "evaluate")
    evaluate_config = load_config(definition.evaluate_config_class, config, settings)
    return evaluate_model(
        task_class, *definition.read_configured_model(evaluate_config), evaluate_config
    )


@isolate_call
def model_card(product: str, model: PathOrUrl | None = None) -> ModelCard:
    """Return the card of the file `model`, or of the product's bundled model."""
    return get_product(product).read_model(fspath(model) if model else None)[1]
