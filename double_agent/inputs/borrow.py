"""Using a caller's models and tensors, and leaving them as they were."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from double_agent.solution import Model


@contextmanager
def borrowed(device: torch.device, *models: Model) -> Iterator[list[Model]]:
    """The models in evaluation mode, with gradients on and autocast off, whatever the caller has set.

    A hook finds the modules that a plain function calls: in training mode they would give other
    predictions from run to run, and their batch norms would learn from the attack.
    """
    thread, switched = threading.get_ident(), []

    def to_evaluation_mode(module: nn.Module, _: object = None) -> None:
        if module.training and threading.get_ident() == thread:
            for part in module.modules():
                if part.training:
                    part.training = False
                    switched.append(part)

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        register_module_forward_pre_hook(to_evaluation_mode),
    ):
        try:
            usable = [differentiable(model) for model in models]
            for module in (part for model in usable if isinstance(model, nn.Module) for part in model.modules()):
                to_evaluation_mode(module)
            yield usable
        finally:
            for module in switched:
                module.training = True


def differentiable(model: Model) -> Model:
    """Autograd refuses weights that were made in inference mode, but takes copies of them."""
    frozen = isinstance(model, nn.Module) and any(t.is_inference() for t in (*model.parameters(), *model.buffers()))
    return copy.deepcopy(model) if frozen else model


def checked(images: Tensor, labels: Tensor | Sequence[int], models: Sequence[Model]) -> tuple[Tensor, Tensor]:
    """Copies of the images and labels, or a ValueError that says what is wrong with them."""
    labels = torch.as_tensor(labels, device=images.device)
    if images.ndim < 2 or not len(images) or images.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"images must be a float32 or float64 batch, not {images.dtype} {tuple(images.shape)}")
    if not ((images >= 0) & (images <= 1)).all():
        raise ValueError("images must lie in [0, 1]; put the normalisation inside the model")
    if labels.shape != images.shape[:1] or labels.is_floating_point():
        raise ValueError(f"labels must be {len(images)} integers, not {labels.dtype} {tuple(labels.shape)}")
    images, labels = images.detach().clone(memory_format=torch.contiguous_format), labels.long().clone()
    for model in models:
        logits = model(images[:1].clone().requires_grad_().clone())
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            raise ValueError("a model must return one tensor of logits, N x classes, with 2 or more classes")
        if not logits.requires_grad:
            raise ValueError("a model's logits must have a gradient; does its forward use no_grad or detach?")
        if labels.min() < 0 or labels.max() >= logits.shape[1]:
            raise ValueError(f"labels must be from 0 to {logits.shape[1] - 1}")
    return images, labels
