"""Throughput of the infer step, from COG to COG, on the available device."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import process_time
from typing import NamedTuple
from unittest import mock

import numpy as np
import rasterio
import torch

import treecensus
from benchmarks.inputs import write_cover_scene, write_dead_trees_scene
from benchmarks.runs import prepare_store, read_step_output
from benchmarks.table import ResultRow, format_goal
from benchmarks.timing import time_call, time_command
from treecensus.models.predictor import Predictor
from treecensus.models.serialization import load_model
from treecensus.products.registry import PRODUCTS
from treecensus.runtime import count_usable_cores


class InferenceCase(NamedTuple):
    product: str
    write_imagery: Callable[[Path, int], Path]
    # Input sizes on CPU and GPU, and the window size on a large GPU.
    cpu_px: int
    gpu_px: int
    gpu_window_px: int
    # Target output throughput on an H100 with 16 cores.
    goal_mpx_s: int

    def load_predictor(self) -> Predictor:
        return Predictor(*load_model(PRODUCTS[self.product].bundled_model.read_bytes(), "bundled"))

    def prepare_store(self, directory: Path, side_px: int, copy_imagery: bool = True) -> Path:
        imagery = self.write_imagery(directory / "in", side_px)
        return prepare_store(
            "infer", self.product, imagery, directory / "store", copy_imagery=copy_imagery
        )


_CASES = (
    InferenceCase("tree-cover", write_cover_scene, 4096, 32_768, 2048, 1350),
    InferenceCase("dead-trees", write_dead_trees_scene, 6144, 49_152, 4096, 430),
)


def benchmark_throughput(directory: Path) -> Iterator[ResultRow]:
    for case in _CASES:
        predictor, case_directory = case.load_predictor(), directory / case.product
        on_gpu, scale = predictor.device.type == "cuda", predictor.card.architecture.upscale**2
        device = torch.cuda.get_device_name() if on_gpu else f"{count_usable_cores()} CPU threads"
        window_px = predictor.default_window_px
        tiny_store = case.prepare_store(case_directory / "tiny", 64)
        startup_cost = time_command(
            "treecensus", "step", "infer", "--store", tiny_store, "--name=a"
        )
        yield ResultRow(f"`infer` of {case.product}, start-up", startup_cost)
        treecensus.step("infer", case.prepare_store(case_directory / "warm", 2 * window_px), "a")
        store = case.prepare_store(case_directory / "large", case.gpu_px if on_gpu else case.cpu_px)
        # Alternate both and take medians, since run-to-run variance exceeds their difference.
        stores = [*(shutil.copytree(store, case_directory / name) for name in "ab"), store]
        samples = []
        for trial_store in stores:
            cost = time_call(
                lambda trial_store=trial_store: treecensus.step("infer", trial_store, "a")
            )
            samples.append(
                (_get_pixel_count(trial_store) / cost.seconds, _measure_network_rate(predictor))
            )
        rate, network_rate = np.median(samples, axis=0) * scale / 1e6
        goal = format_goal(f"{case.goal_mpx_s:,} Mpx/s on an H100", rate >= case.goal_mpx_s)
        workload = f"`infer` of {case.product}, COG to COG, on {device}"
        yield ResultRow(workload, f"{rate:,.1f} Mpx/s", goal=goal if on_gpu else "")
        input_px = window_px + 2 * (
            predictor.card.margin_px - predictor.card.architecture.context_px
        )
        for condition, baseline_rate in (
            ("on the same windows", network_rate * (window_px / input_px) ** 2),
            ("without margins", network_rate),
        ):
            baseline = f"the network alone {condition}: {baseline_rate:,.1f} Mpx/s"
            goal = format_goal("85 %", rate >= 0.85 * baseline_rate)
            yield ResultRow(
                "Relative throughput", f"{100 * rate / baseline_rate:.0f} %", baseline, goal=goal
            )
        if not on_gpu:
            treecensus.step("postprocess", case_directory / "warm/store", "a")
            cost = time_call(lambda store=store: treecensus.step("postprocess", store, "a"))
            rate = _get_pixel_count(store) * scale / cost.seconds / 1e6
            yield ResultRow(f"`postprocess` of {case.product}, on {device}", f"{rate:,.0f} Mpx/s")


def benchmark_overhead(directory: Path) -> Iterator[ResultRow]:
    """Measure the step's CPU time with GPU-sized windows and a zero-cost network."""
    for case in _CASES:
        predictor, side_px = case.load_predictor(), 3 * case.gpu_window_px
        scale = predictor.card.architecture.upscale**2
        mock_predict = _make_mock_predict(
            predictor, case.write_imagery(directory / case.product, 1024), case.gpu_window_px
        )
        for source, is_copied in (("the store's COGs", True), ("a deflate GeoTIFF", False)):
            original_store = case.prepare_store(
                directory / f"{case.product}-{is_copied}", side_px, is_copied
            )
            # The first run pays for page faults, which a long run incurs only once.
            for store in (
                shutil.copytree(original_store, original_store.with_name("copy")),
                original_store,
            ):
                with mock.patch.object(Predictor, "predict", mock_predict):
                    start_time = process_time()
                    treecensus.step("infer", store, "a", window_px=case.gpu_window_px)
                    rate = _get_pixel_count(store) * scale / (process_time() - start_time) / 1e6
            stored_bytes = sum(
                asset.size for asset in read_step_output(store, "infer").assets.values()
            )
            yield ResultRow(
                f"`infer` of {case.product} without the network, from {source}",
                f"{rate:,.0f} Mpx/s per core; stores "
                f"{stored_bytes / _get_pixel_count(store) / scale:.3f} B/px",
                goal=f"{case.goal_mpx_s:,} Mpx/s needs {case.goal_mpx_s / rate:.1f} cores",
            )


def _get_pixel_count(store: Path) -> int:
    return read_step_output(store, "infer").properties["treecensus:results"]["pixels"]


def _make_mock_predict(predictor: Predictor, sample: Path, window_px: int) -> Callable:
    """Make a `predict` mock that tiles a real prediction, and copies arrays as a GPU would."""
    upscale, margin_px = predictor.card.architecture.upscale, predictor.card.margin_px
    with rasterio.open(sample) as dataset:
        prediction = predictor.predict(dataset.read())
    prediction = np.tile(prediction, (1, *[window_px * upscale // prediction.shape[1] + 1] * 2))

    def replay_prediction(_: Predictor, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
        height, width = (np.array(image.copy().shape[1:]) - 2 * margin_px) * upscale
        return prediction[:, :height, :width].copy()

    return replay_prediction


def _measure_network_rate(predictor: Predictor) -> float:
    """Return input pixels per second through the network alone, on a preloaded window."""
    card, on_gpu = predictor.card, predictor.device.type == "cuda"
    side_px = predictor.default_window_px + 2 * card.margin_px
    image = torch.randint(1, 256, (1, 4, side_px, side_px), dtype=torch.uint8).to(predictor.device)
    thread_count, initial_threads = 1 if on_gpu else count_usable_cores(), torch.get_num_threads()
    window_count = 32 if on_gpu else 4 * thread_count

    def run_forward(_: int) -> None:
        with torch.inference_mode():
            predictor.network(image, trim=True)[0, 0, 0, 0].item()

    with ThreadPoolExecutor(thread_count, "network", torch.set_num_threads, (1,)) as pool:
        list(pool.map(run_forward, range(2 * thread_count)))
        cost = time_call(lambda: list(pool.map(run_forward, range(window_count))))
    torch.set_num_threads(initial_threads)
    return window_count * (side_px - 2 * card.architecture.context_px) ** 2 / cost.seconds
