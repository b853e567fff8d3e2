"""A model as people write it, turned into one that gives logits, or refused with the cause.

A model that cannot be attacked must never look robust, so it is tried out before any attack.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from double_agent.solution import Model, lead

TRIAL_IMAGES = 4  # of the caller's, and as many of noise: one saturated image proves nothing
INSIDE = 1e-6  # torch's clamp has no gradient at its very bounds
SCATTER = 1e-3  # of the logits' size: more than a GPU's own, between two calls on one batch
SUM_ERROR = 1e-3  # of probabilities


def scores_of(output: Any) -> Tensor:
    """Rows x outputs, from a tensor, a tuple's first item, or whatever is named `logits`."""
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim not in (1, 2) or not output.is_floating_point():
        raise ValueError("a model must return N x classes logits: alone, first in a tuple, or named `logits`")
    return output[:, None] if output.ndim == 1 else output


def slopes_of(model: Model, images: Tensor) -> Tensor:
    """For each image, the norm of the gradient of the leading class's lead."""
    leaf = images.clone().requires_grad_()
    logits = model(leaf)
    leads = lead(logits, logits.argmax(1)).sum()
    slope = torch.autograd.grad(leads, leaf, allow_unused=True)[0] if leads.requires_grad else None
    if slope is None:
        raise ValueError("the model has no gradient; does it use no_grad, detach, NumPy or whole numbers?")
    return slope.flatten(1).norm(dim=1)


class Classifier:
    def __init__(self, model: Callable[[Tensor], Any], images: Tensor) -> None:
        """Raises a ValueError if the model cannot be attacked on images like these."""
        self.model = model
        own = images[torch.linspace(0, len(images) - 1, min(TRIAL_IMAGES, len(images))).long().to(images.device)]
        noise = torch.rand(own.shape, generator=torch.Generator().manual_seed(0)).to(own)
        trial = torch.cat([own, noise])
        scores = self.steady_scores(trial)

        in_unit_range = bool(((scores >= 0) & (scores <= 1)).all())
        if scores.shape[1] == 1 and in_unit_range:
            raise ValueError("the model's one output may be a probability or a logit; return two logits instead")
        self.gives_probabilities = in_unit_range and bool(((scores.sum(1) - 1).abs() < SUM_ERROR).all())
        self.classes = max(2, scores.shape[1])

        slopes = slopes_of(self, trial)
        usable = slopes.isfinite() & (slopes > 0)
        if not usable.any():
            raise ValueError("the model's gradient is zero or not finite; does it round, or leave the graph?")
        usable_own = slopes[: len(own)][usable[: len(own)]]
        self.slope = float((usable_own if len(usable_own) else slopes[usable]).median())  # logits for a unit of norm

    @torch.no_grad()
    def steady_scores(self, trial: Tensor) -> Tensor:
        try:
            first, second = (scores_of(self.model(trial.clone())) for _ in range(2))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            images = f"{trial.dtype} images of {tuple(trial.shape[1:])} on {trial.device}"
            raise ValueError(f"the model cannot take {images}: {error}") from error
        if len(first) != len(trial):
            raise ValueError(f"the model gave {len(first)} rows for {len(trial)} images")
        if not first.isfinite().all():
            raise ValueError("the model's logits are not finite: it gives NaN or infinity")
        if (first - second).abs().max() > SCATTER * (first - first.mean()).abs().max():
            raise ValueError("the model is random: two calls on the same images differ")
        return first

    def check_labels(self, labels: Tensor) -> None:
        if labels.min() < 0 or labels.max() >= self.classes:
            raise ValueError(f"labels must be from 0 to {self.classes - 1}")

    def __call__(self, images: Tensor) -> Tensor:
        """Logits. For a gradient, black and white move just inside [0, 1], in case the model clamps."""
        nudge = INSIDE * ((images == 0).to(images) - (images == 1).to(images)) if images.requires_grad else 0
        scores = scores_of(self.model(images + nudge)).to(images.dtype)  # a new tensor, which the model may change
        if self.gives_probabilities:
            return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores
