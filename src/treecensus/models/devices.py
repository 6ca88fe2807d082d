"""Device and precision selection, and transfers between host and device."""

from typing import Any

import torch
from numpy.typing import NDArray

from treecensus.errors import InputError


def select_device(name: str) -> torch.device:
    """Resolve the device `name`; `auto` is the first GPU if available, otherwise the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device {name} is not available: torch finds {torch.cuda.device_count()} GPUs."
        )
    return device


def select_precision(name: str, device: torch.device) -> torch.dtype:
    """Resolve the precision `name`; `auto` is half precision if natively supported.

    Emulated half precision is slower than full precision.
    """
    if name != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[name]
    if device.type == "cuda":
        return (
            torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
        )
    return torch.bfloat16 if has_native_bf16() else torch.float32


def has_native_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `values` to `device` through pinned memory, so that the copy overlaps GPU kernels."""
    tensor = torch.as_tensor(values)
    if device.type == "cpu":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def to_host(values: torch.Tensor) -> NDArray[Any]:
    """Copy `values` to the host through pinned memory, and wait for the current stream."""
    host_tensor = values.to("cpu", non_blocking=True)
    if values.is_cuda:
        # A blocking event sleeps, whereas a stream sync would busy-wait on a core needed for
        # decoding.
        stream = torch.cuda.current_stream(values.device)
        stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
    return host_tensor.numpy()
