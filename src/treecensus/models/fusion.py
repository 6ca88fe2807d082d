"""Receptive field measurement and operator fusion for trained networks with any encoder."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from treecensus.models.network import SegmentationNetwork
from treecensus.models.unet import ConvUnit, ResidualBlock, ResNet18

MAX_RECEPTIVE_RADIUS_PX = 192


def measure_receptive_field(network: SegmentationNetwork, stride_px: int) -> int | None:
    """Return the receptive field radius in pixels, or None if it exceeds the maximum.

    Measured by propagating a NaN through `compute_logits`, which also detects global pooling. The
    radius is rounded up to a multiple of `stride_px`.
    """
    start = MAX_RECEPTIVE_RADIUS_PX + stride_px
    image = torch.zeros(1, network.scaling.channels, 2 * stride_px, 2 * start + stride_px)
    image[..., start : start + stride_px] = torch.nan
    with torch.no_grad():
        output = copy.deepcopy(network).cpu().eval().compute_logits(image)
    affected_columns = output.isnan().flatten(0, 2).any(dim=0).nonzero()
    affected_columns //= output.shape[-1] // image.shape[-1]
    left, right = int(affected_columns.min()), int(affected_columns.max()) + 1
    if (radius_px := max(start - left, right - start - stride_px)) > MAX_RECEPTIVE_RADIUS_PX:
        return None
    return math.ceil(radius_px / stride_px) * stride_px


def fold_batch_norm(network: SegmentationNetwork) -> SegmentationNetwork:
    """Return a copy of `network` with each batch norm folded into the preceding convolution."""
    network = copy.deepcopy(network).cpu().eval()
    members = [child for child in network.children() if isinstance(child, SegmentationNetwork)]
    for member in members or [network]:
        _fold_in_place(member)
    return network


def fuse_relu(network: SegmentationNetwork) -> None:
    """Fuse ReLU into the convolutions of a folded `network`, for a CPU with oneDNN."""
    for module in list(network.modules()):
        if isinstance(module, ConvUnit):
            module[0], module[2] = _FusedConvRelu(module[0]), nn.Identity()
        elif isinstance(module, ResidualBlock | ResNet18):
            module.set_submodule("conv1", _FusedConvRelu(module.conv1))
            module.act1 = nn.Identity()


class _FusedConvRelu(nn.Module):
    """The fused operator that torch.compile would select, without its 30 s of compilation."""

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, x: Tensor) -> Tensor:
        conv = self.convolution
        arguments = conv.padding, conv.stride, conv.dilation, conv.groups
        output: Tensor = torch.ops.mkldnn._convolution_pointwise(
            x, conv.weight, conv.bias, *arguments, "relu", [], ""
        )
        return output


def _fold_in_place(network: SegmentationNetwork) -> None:
    for convolution, name in _find_conv_norm_pairs(network):
        norm = network.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # timm's norm layers include their activation.
        network.set_submodule(name, getattr(norm, "act", nn.Identity()))


def _find_conv_norm_pairs(network: SegmentationNetwork) -> list[tuple[nn.Conv2d, str]]:
    """Return each convolution that directly feeds a batch norm, with that norm's name."""
    outputs: list[tuple[Tensor, nn.Conv2d]] = []
    pairs: list[tuple[nn.Conv2d, str]] = []
    names = {module: name for name, module in network.named_modules()}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            outputs.append((output, module))
        else:
            pairs.extend((conv, names[module]) for tensor, conv in outputs if tensor is inputs[0])

    layers = [module for module in names if isinstance(module, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    with torch.no_grad():
        network.compute_logits(torch.zeros(1, network.scaling.channels, 32, 32))
    for hook in hooks:
        hook.remove()
    return pairs
