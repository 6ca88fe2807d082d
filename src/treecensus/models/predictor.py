"""Streaming inference engine that overlaps reading, the forward pass and the caller's writes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treecensus.geo.grid.windows import PixelWindow
from treecensus.models.card import ModelCard
from treecensus.models.devices import (
    has_native_bf16,
    select_device,
    select_precision,
    to_device,
    to_host,
)
from treecensus.models.fusion import fold_batch_norm, fuse_relu
from treecensus.models.network import SegmentationNetwork
from treecensus.runtime import prefetch_map
from treecensus.typing import BoolArray, ByteArray

# Inference workers are threads that run the network. Each holds one window's activations.
_MAX_CPU_WORKERS, _GPU_WORKERS = 4, 3
# The activations of three windows of the largest size total about half of this.
_LARGE_GPU_BYTES = 15 * 10**9
# Each reader holds a window in memory, and GPU windows are large.
_MAX_READERS = 16


class Predictor:
    """A model optimized for inference on one device."""

    def __init__(
        self,
        card: ModelCard,
        network: SegmentationNetwork,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.card = card
        self.device = select_device(device)
        self.dtype = select_precision(precision, self.device)
        self.network = fold_batch_norm(network).requires_grad_(False)
        self.network.to(self.device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._gpu_workers = self._start_gpu_workers() if self.device.type == "cuda" else None
        if not self._gpu_workers and self.dtype == torch.bfloat16 and has_native_bf16():
            fuse_relu(self.network)

    @property
    def default_window_px(self) -> int:
        """The largest window size that memory allows, which minimizes margin overhead."""
        architecture, side_px = self.card.architecture, 768
        if self._gpu_workers:
            total_bytes = torch.cuda.get_device_properties(self.device).total_memory
            side_px = 2048 if total_bytes >= _LARGE_GPU_BYTES else 1024
            # Networks that upscale have many channels at full resolution; the others downsample.
            side_px *= 2 if architecture.upscale == 1 else 1
        return int(side_px / architecture.window_divisor)

    def stream(
        self,
        read: Callable[[PixelWindow], ByteArray],
        windows: Sequence[PixelWindow],
        threads: int,
        select_pixels: Callable[[PixelWindow, BoolArray], BoolArray] = lambda _, observed: observed,
    ) -> Iterator[tuple[PixelWindow, NDArray[Any]]]:
        """Yield each of `windows` with its prediction, in order.

        `select_pixels(window, observed)` returns the mask of pixels to predict.
        """

        def predict_window(window: PixelWindow) -> tuple[PixelWindow, NDArray[Any]]:
            image = read(padded_window := window.pad(self.card.margin_px))
            return window, inference_workers.submit(
                self.predict, image, select_pixels(padded_window, image[0] > 0)
            ).result()

        with self._open_workers(threads, len(windows)) as (inference_workers, reader_count):
            yield from prefetch_map(predict_window, windows, reader_count)

    def predict(self, image: ByteArray, mask: BoolArray | None = None) -> NDArray[Any]:
        """Return the decoded bands for `image`, cropped by the margin that `image` includes."""
        architecture = self.card.architecture
        image_window = PixelWindow(0, 0, image.shape[2], image.shape[1])
        core_window = image_window.pad(-self.card.margin_px)
        mask = (image[0] > 0 if mask is None else mask)[core_window.to_slices(image_window)]
        output_window = core_window.shift(-architecture.context_px, -architecture.context_px)
        output_window = PixelWindow(*(edge * architecture.upscale for edge in output_window))
        if not mask.any():
            return np.full(
                (architecture.outputs, *output_window.shape),
                architecture.nodata,
                architecture.dtype,
            )
        with torch.inference_mode():
            logits = self.network(to_device(image, self.device)[None], trim=True)
            values = self.network.decode(logits[0, :, *output_window.to_slices(image_window)])
            values = values.to(getattr(torch, architecture.dtype))
            if not mask.all():
                subpixels = values.unflatten(2, (-1, architecture.upscale)).unflatten(
                    1, (-1, architecture.upscale)
                )
                is_masked = ~to_device(mask, self.device)[:, None, :, None]
                subpixels.masked_fill_(is_masked, architecture.nodata)
            return to_host(values)

    @contextmanager
    def _open_workers(
        self, threads: int, window_count: int
    ) -> Iterator[tuple[ThreadPoolExecutor, int]]:
        """Yield the inference worker pool and the number of reader threads that saturate it."""
        if self._gpu_workers:
            yield self._gpu_workers, min(threads + _GPU_WORKERS, _MAX_READERS)
            return
        # Running windows in parallel uses the cores better than parallelizing within one window.
        threads_per_worker = -(-threads // min(_MAX_CPU_WORKERS, window_count or 1))
        worker_count, previous_threads = threads // threads_per_worker, torch.get_num_threads()
        try:
            with ThreadPoolExecutor(
                worker_count, "inference", torch.set_num_threads, (threads_per_worker,)
            ) as inference_workers:
                yield inference_workers, 2 * worker_count
        finally:
            torch.set_num_threads(previous_threads)

    def _start_gpu_workers(self) -> ThreadPoolExecutor:
        """Start workers with one CUDA stream each, so that copies overlap other kernels.

        The workers persist, because cuDNN caches plans per thread and the allocator caches blocks
        per stream.
        """
        # Warm up in one thread: torch loads its linear algebra backend lazily, which is not
        # thread-safe. This also waits for the weights, which were copied on the default stream.
        side_px = 2 * self.card.margin_px + self.card.architecture.stride_px
        self.predict(np.full((len(self.card.bands), side_px, side_px), 128, np.uint8))
        return ThreadPoolExecutor(_GPU_WORKERS, "inference", _set_thread_stream, (self.device,))


def _set_thread_stream(device: torch.device) -> None:
    torch.cuda.set_stream(torch.cuda.Stream(device))
