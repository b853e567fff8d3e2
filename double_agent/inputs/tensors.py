"""A caller's images and labels, as tensors that the attacks can use."""

from typing import Any

import numpy
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch import Tensor, nn

from double_agent.solution import from_levels

ROUNDING = 1e-5  # a resize can leave white this far above 1
FLOATS = (torch.float32, torch.float64)


def as_tensor(values: Any, name: str) -> Tensor:
    try:
        if isinstance(values, Image.Image):
            return from_picture(values)
        if isinstance(values, list | tuple) and values and not isinstance(values[0], int | float):
            tensors = [as_tensor(value, name) for value in values]
            if isinstance(values[0], Image.Image):  # a grey picture among coloured ones gets their three channels
                tensors = [tensor.expand(max(map(len, tensors)), -1, -1) for tensor in tensors]
            return torch.stack(tensors)
        if hasattr(values, "__array__") and not isinstance(values, Tensor):
            values = numpy.array(values, order="C")  # torch refuses a flipped array
        return torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a tensor, an array, or a list of those with one shape: {error}") from error


def from_picture(picture: Image.Image) -> Tensor:
    """Its colours, whatever its mode: a palette's numbers or CMYK's inks are none. Grey stays one channel."""
    if not picture.mode.startswith(("I", "F")):  # converting more than 8 bits would clip them
        picture = picture.convert("L" if Image.getmodebase(picture.mode) == "L" else "RGB")
    return TF.to_tensor(picture)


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


def checked_labels(labels: Any, images: Tensor, name: str = "labels") -> Tensor:
    """A copy, on the images' device."""
    labels = as_tensor(labels, name)
    if labels.numel() != len(images) or (labels.is_floating_point() and labels.frac().any()):
        raise ValueError(f"{name} must be {len(images)} integers, not {labels.dtype} {tuple(labels.shape)}")
    with torch.inference_mode(False):
        return labels.flatten().to(images.device, torch.long, copy=True)


def checked_targets(target: Any, labels: Tensor, classes: int) -> Tensor:
    """One class for all the images, or one for each."""
    targets = as_tensor(target, "target")
    targets = checked_labels(
        targets.flatten().expand(len(labels)) if targets.numel() == 1 else targets, labels, "target"
    )
    if targets.min() < 0 or targets.max() >= classes:
        raise ValueError(f"target must be from 0 to {classes - 1}")
    if same := (targets == labels).nonzero()[:, 0].tolist():
        raise ValueError(f"target must be a wrong class, but it is the label of image {same[0]}")
    return targets


def to_levels(images: Tensor, levels: int = 256) -> Tensor:
    """The nearest images with this many grey levels, to the same last bit on every device."""
    return from_levels((images * (levels - 1)).round(), levels - 1)
