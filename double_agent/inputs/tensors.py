"""A caller's images and labels, as tensors that the attacks can use."""

from typing import Any

import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch import Tensor, nn

from double_agent.solution import from_levels

ROUNDING = 1e-5  # a resize can leave white this far above 1
FLOATS = (torch.float32, torch.float64)


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Image.Image):
        return TF.to_tensor(values)
    try:
        if isinstance(values, list | tuple) and values and not isinstance(values[0], int | float):
            return torch.stack([as_tensor(value, name) for value in values])
        return values if isinstance(values, Tensor) else torch.tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor, an array, or a list of those with one shape: {error}") from error


def checked_images(images: Any, model: object) -> Tensor:
    """A copy. What is not a tensor takes the device and the type of the model's weights."""
    batch = as_tensor(images, "images").detach()
    if batch.ndim < 2 or not batch.numel() or batch.dtype not in FLOATS:
        raise ValueError(f"images must be a float32 or float64 batch, not {batch.dtype} {tuple(batch.shape)}")
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    if weight is not None and weight.dtype in FLOATS and not isinstance(images, Tensor):
        batch = batch.to(weight)
    if not ((batch >= -ROUNDING) & (batch <= 1 + ROUNDING)).all():
        raise ValueError("images must lie in [0, 1]; put the normalisation inside the model")
    with torch.inference_mode(False):
        return batch.clamp(0, 1).contiguous()


def checked_labels(labels: Any, images: Tensor) -> Tensor:
    """A copy, on the images' device."""
    labels = as_tensor(labels, "labels")
    if labels.shape != images.shape[:1] or labels.is_floating_point():
        raise ValueError(f"labels must be {len(images)} integers, not {labels.dtype} {tuple(labels.shape)}")
    with torch.inference_mode(False):
        return labels.to(images.device, torch.long, copy=True)


def to_levels(images: Tensor, levels: int = 256) -> Tensor:
    """The nearest images with this many grey levels, to the same last bit on every device."""
    return from_levels((images * (levels - 1)).round(), levels - 1)
