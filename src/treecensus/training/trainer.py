"""Optimisation: training steps, the exponential moving average of weights, and their state."""

import copy
import math
from collections.abc import Callable

import safetensors.torch
import torch
from torch import Tensor

from treecensus.models.devices import select_device, select_precision, to_device
from treecensus.models.network import SegmentationNetwork
from treecensus.training.config import TrainingConfig

_WARM_UP_SHARE = 0.03
_EMA_SHARE = 0.03


class Trainer:
    """AdamW with a cosine schedule. `ema_network` is the one that is validated and saved."""

    def __init__(
        self,
        network: SegmentationNetwork,
        options: TrainingConfig,
        loss_function: Callable[..., Tensor],
    ) -> None:
        self._loss_function = loss_function
        self._step_count = options.steps
        self._peak_learning_rate = options.peak_learning_rate
        self.device = select_device(options.compute.device)
        self._dtype = select_precision(options.compute.precision, self.device)
        self._network = network.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_network: SegmentationNetwork = copy.deepcopy(self._network).eval()
        self._optimiser = torch.optim.AdamW(
            network.parameters(), weight_decay=options.weight_decay, fused=True
        )
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._dtype == torch.float16)
        weights = (model.state_dict().values() for model in (self.ema_network, self._network))
        self._ema_pairs = [
            pair for pair in zip(*weights, strict=True) if pair[0].is_floating_point()
        ]

    def train_step(self, step: int, batch: list[Tensor]) -> Tensor:
        """Run optimisation step `step` (0-based) on `batch` and return its loss."""
        lr_factor = min(
            (step + 1) / (_WARM_UP_SHARE * self._step_count),
            (1 + math.cos(math.pi * step / self._step_count)) / 2,
        )
        self._optimiser.param_groups[0]["lr"] = self._peak_learning_rate * lr_factor
        image, *targets = (to_device(tensor, self.device) for tensor in batch)
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            logits = self._network(image)
        loss = self._loss_function(logits, *targets)
        self._optimiser.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        ema_span = max(min(_EMA_SHARE * self._step_count, step / 8), 1)
        for ema_weight, weight in self._ema_pairs:
            ema_weight.lerp_(weight, 1 / ema_span)
        return loss.detach()

    def dump_state(self) -> bytes:
        groups = {"network": self._network.state_dict(), "average": self.ema_network.state_dict()}
        groups |= self._optimiser.state_dict()["state"]
        return safetensors.torch.save(
            {
                f"{group}/{name}": tensor.cpu().contiguous()
                for group, tensors in groups.items()
                for name, tensor in tensors.items()
            }
        )

    def load_state(self, content: bytes) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in safetensors.torch.load(content).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        self._network.load_state_dict(groups.pop("network"))
        self.ema_network.load_state_dict(groups.pop("average"))
        parameters = list(self._network.parameters())
        for index, tensors in groups.items():
            parameter = parameters[int(index)]
            # The fused optimiser needs its moments in the same memory format as their parameter.
            self._optimiser.state[parameter] = {
                name: torch.empty_like(parameter).copy_(value)
                if value.ndim
                else value.to(self.device)
                for name, value in tensors.items()
            }
