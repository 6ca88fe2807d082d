"""Resumable training, from labelled imagery to a model file."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import torch

from treecensus.config import ComputeConfig
from treecensus.io.store import Store, compute_cache_key, compute_multihash
from treecensus.io.store.outputs import OutputWriter
from treecensus.models.card import ModelCard, read_card
from treecensus.models.devices import select_device
from treecensus.models.fusion import measure_receptive_field
from treecensus.models.network import SegmentationNetwork
from treecensus.models.predictor import Predictor
from treecensus.models.serialization import dump_model, load_model
from treecensus.runtime import prefetch_map
from treecensus.sources.files.scenes import list_scene_files
from treecensus.sources.input_spec import InputSpec
from treecensus.training.config import DatasetConfig, EvaluationConfig, TrainingConfig
from treecensus.training.datasets import BasePlot, compute_band_statistics
from treecensus.training.figures import draw_curves
from treecensus.training.splits import DatasetSplits, split_plots
from treecensus.training.task import AnyTrainingTask, Scores
from treecensus.training.trainer import Trainer

log = logging.getLogger(__name__)
HistoryRow = dict[str, Any]
# Settings that do not affect the weights. The card and the training key omit them.
_EXCLUDED_FIELDS = {"overwrite", "compute", "card", "min_confidence"}
_STATE_FILES = ("state-0.safetensors", "state-1.safetensors")
_TRAINING_FILES = (*_STATE_FILES, "history.json", "curves.png", "examples.png")


def train_model(
    product: str,
    task_class: type[AnyTrainingTask],
    input_spec: InputSpec,
    initial_weights: bytes | None,
    options: TrainingConfig,
    on_progress: Callable[[int, int], None],
    inputs: Sequence[str] = (),
) -> ModelCard:
    """Write the best checkpoint to `options.out`; `initial_weights` is a model to fine-tune.

    `inputs` are the URLs of the inputs other than the imagery.
    """
    initial_card = read_card(initial_weights, str(options.init)) if initial_weights else None
    if initial_card:
        input_spec = InputSpec(initial_card.bands, initial_card.pixel_m)
    task = task_class(options, input_spec, initial_card)
    splits = split_plots(task.plots, options.split, options.seed)
    settings = options.model_dump(mode="json", exclude=_EXCLUDED_FIELDS | options.path_fields)
    all_plots = task.plots + task.controls
    weights_hash = initial_weights and compute_multihash(initial_weights)
    key = compute_cache_key(settings, weights_hash, [_compute_plot_key(plot) for plot in all_plots])
    directory, filename = Store.split_url(options.out)
    checkpoint_store = Store(
        directory.get_href(f"{filename.removesuffix('.safetensors')}.training/{key}")
    )

    def list_inputs() -> Iterator[str]:
        yield from inputs
        yield from list_scene_files(scene for plot in all_plots for scene in plot.scenes)

    # With `key` in the command, the model of a different training needs `overwrite`.
    writer = OutputWriter(f"train {key}", overwrite=options.overwrite, list_inputs=list_inputs)
    checkpoints = [f"step-{step}.safetensors" for step in _get_validation_steps(options)]
    writer.check([options.out, *map(checkpoint_store.get_href, [*checkpoints, *_TRAINING_FILES])])

    with _isolate_torch_state(options.seed, options.compute):
        card, network = (
            load_model(initial_weights, str(options.init))
            if initial_weights
            else build_untrained_model(product, task, splits)
        )
        card = card.model_copy(update={"created": _get_utc_date(), **task.card_fields})
        trainer = Trainer(network, options, task.compute_loss)
        history = _run_training_loop(
            trainer, card, task, splits, options, checkpoint_store, writer, on_progress
        )

        best_row = choose_checkpoint(history, task.checkpoint_metric[0], task.iou_tolerance)
        best_weights = checkpoint_store.read_required(f"step-{best_row['step']}.safetensors")
        card, network = load_model(best_weights, "the checkpoint")
        predictor = _build_predictor(card, network, options)
    holdout = {"validation": splits.validation} | ({"test": splits.test} if splits.test else {})
    predictions = {name: task.predict_plots(predictor, plots) for name, plots in holdout.items()}
    if options.min_confidence is None:
        # Totals vary too much between locations to calibrate on the validation plots alone.
        all_predictions = task.predict_plots(predictor, splits.train) + predictions["validation"]
        card = task.calibrate_threshold(splits.train + splits.validation, all_predictions, card)
    else:
        card = card.model_copy(update={"min_confidence": options.min_confidence})
    lineage = ""
    if initial_card:
        lineage = f" Fine-tuned from {initial_card.name}: {initial_card.training_data}"
    best_step, band_statistics = best_row["step"], compute_band_statistics(splits.train)
    metadata = {"key": key, "best_step": best_step, "imagery": band_statistics}
    card_updates = {
        "name": options.card.name or f"{product}-{key[:8]}",
        "training_data": options.card.training_data or task.describe_data(splits.train) + lineage,
        "limits": options.card.limits or card.limits,
        "training": settings | metadata,
        "scores": {
            split_name: task.score_predictions(plots, predictions[split_name], card)
            for split_name, plots in holdout.items()
        },
    }
    card = card.model_copy(update=card_updates)
    writer.write_bytes(options.out, dump_model(card, network))
    examples_png = task.draw_predictions(splits.validation, predictions["validation"], card)
    writer.write_bytes(checkpoint_store.get_href("examples.png"), examples_png)
    log.info(
        "Selected the checkpoint of step %d. Training curves and examples are in %s",
        best_step,
        checkpoint_store.url,
    )
    return card


def evaluate_model(
    task_class: type[AnyTrainingTask], weights: bytes, card: ModelCard, options: EvaluationConfig
) -> Scores:
    return task_class.evaluate_model(
        options, card, lambda: _build_predictor(*load_model(weights, card.name), options)
    )


def choose_checkpoint(
    history: list[HistoryRow], metric: str, iou_tolerance: float | None
) -> HistoryRow:
    """Return the row with the lowest `metric` within `iou_tolerance` of the best IoU."""
    if iou_tolerance is not None:
        min_iou = max(row["iou"] or 0 for row in history) - iou_tolerance
        history = [row for row in history if (row["iou"] or 0) >= min_iou]
    return min(history, key=lambda row: (row[metric] or 0, -row["step"]))


@contextmanager
def _isolate_torch_state(seed: int, compute: ComputeConfig) -> Iterator[None]:
    """Set torch's global seed and thread count, and restore the caller's on exit."""
    device, previous_thread_count = select_device(compute.device), torch.get_num_threads()
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices, device_type="cuda"):
        # `torch.manual_seed` would also seed the GPUs whose state is not restored.
        torch.default_generator.manual_seed(seed)
        if cuda_devices:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        torch.set_num_threads(compute.thread_count)
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)


def _run_training_loop(
    trainer: Trainer,
    card: ModelCard,
    task: AnyTrainingTask,
    splits: DatasetSplits[BasePlot],
    options: TrainingConfig,
    checkpoint_store: Store,
    writer: OutputWriter,
    on_progress: Callable[[int, int], None],
) -> list[HistoryRow]:
    def write_file(name: str, content: bytes) -> None:
        writer.write_bytes(checkpoint_store.get_href(name), content)

    history: list[HistoryRow] = json.loads(checkpoint_store.read("history.json") or "[]")
    start_step = history[-1]["step"] if history else 0
    if start_step:
        log.info("Resuming after step %d", start_step)
        trainer.load_state(checkpoint_store.read_required(_STATE_FILES[len(history) % 2]))
    sampler = task.build_sampler(splits.train)
    validation_steps = _get_validation_steps(options)
    losses, titles = [], task.score_titles
    steps = range(start_step, options.steps)
    # No prefetching on CPU: the network uses every core and stalls if another thread takes one.
    worker_count = max(options.compute.thread_count - 1, 1)
    batches = (
        map(sampler, steps)
        if trainer.device.type == "cpu"
        else prefetch_map(sampler, steps, worker_count)
    )
    for step, batch in zip(steps, batches, strict=True):
        losses.append(trainer.train_step(step, batch))
        on_progress(step + 1, options.steps)
        if step + 1 not in validation_steps:
            continue
        predictions = task.predict_plots(
            _build_predictor(card, trainer.ema_network, options), splits.validation
        )
        calibrated_card = task.calibrate_threshold(splits.validation, predictions, card)
        scores = task.score_predictions(splits.validation, predictions, calibrated_card)
        loss = float(torch.stack(losses).mean())
        threshold = calibrated_card.min_confidence
        history.append({"step": step + 1, "loss": loss, "min_confidence": threshold, **scores})
        losses.clear()
        write_file(f"step-{step + 1}.safetensors", dump_model(calibrated_card, trainer.ema_network))
        # Alternate between two state files, so the one that matches the history survives a kill.
        write_file(_STATE_FILES[len(history) % 2], trainer.dump_state())
        write_file("history.json", json.dumps(history, indent=1).encode())
        write_file("curves.png", draw_curves(history, titles))
        summary = ", ".join(f"{title} {scores[name] or 0:.3f}" for name, title in titles.items())
        log.info("Step %d: loss %.3f, %s", step + 1, loss, summary)
    return history


def _build_predictor(
    card: ModelCard, network: SegmentationNetwork, options: DatasetConfig
) -> Predictor:
    return Predictor(card, network, options.compute.device, options.compute.precision)


def _get_utc_date() -> str:
    return datetime.now(UTC).date().isoformat()


def build_untrained_model(
    product: str, task: AnyTrainingTask, splits: DatasetSplits[BasePlot]
) -> tuple[ModelCard, SegmentationNetwork]:
    architecture, network = task.build_model(splits.train)
    receptive_px = measure_receptive_field(network, architecture.stride_px)
    card = ModelCard(
        name=product,
        product=product,
        architecture=architecture,
        bands=task.input_spec.bands,
        pixel_m=task.input_spec.pixel_m,
        margin_px=(receptive_px or 32) + architecture.context_px,
        lattice_px=None if receptive_px else 256,
        created=_get_utc_date(),
    )
    return card, network


def _compute_plot_key(plot: BasePlot) -> str:
    labels = compute_multihash(plot.area.wkb + plot.label_bytes)
    return compute_cache_key(labels, [scene.identity for scene in plot.scenes])


def _get_validation_steps(options: TrainingConfig) -> set[int]:
    count = options.validations
    return {options.steps * (number + 1) // count for number in range(count)}
