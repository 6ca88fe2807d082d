"""Loss terms that several training tasks share."""

from torch import Tensor


def compute_focal_tversky(
    probability: Tensor,
    target: Tensor,
    alpha: float = 0.4,
    beta: float = 0.6,
    gamma: float = 2.0,
    weight: Tensor | float = 1,
) -> Tensor:
    """Return (1 - TP / (TP + alpha FP + beta FN)) ** (1 / gamma) per level, over the batch."""
    axes = (0, 2, 3)
    probability = probability * weight
    true_pos = (probability * target).sum(axes)
    false_pos, false_neg = probability.sum(axes) - true_pos, (target * weight).sum(axes) - true_pos
    index = true_pos / (true_pos + alpha * false_pos + beta * false_neg + 1e-6)
    return (1 - index).clamp(min=1e-6) ** (1 / gamma)
