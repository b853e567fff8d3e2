"""A model as people write it, turned into one that gives logits, or refused with the cause.

A model that cannot be attacked must never look robust. So a trial first does what an attack will do,
and every later pass is watched too.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from double_agent.solution import InputError, Model, first_line, lead

TRIAL_IMAGES = 4  # of the caller's, and one of noise: a saturated image proves nothing
INSIDE = 1e-6  # torch's clamp has no gradient at its very bounds
MASKED = -1e12  # stands for a logit of minus infinity, which no arithmetic survives
SCATTER = 1e-3  # of the leading logits' size: more than a GPU's own, between two calls on one batch
BATCH_SCATTER = 0.03  # the same between batches of two sizes, whose kernels differ
LEADING = 2  # the logits that decide a prediction
SUM_ERROR = 1e-3  # of probabilities


class ModelError(InputError, ValueError):
    """A model cannot be attacked. The message names the cause and the remedy."""


def items_of(output: Any) -> list[Any]:
    """What a model returned, with whatever should be its logits first."""
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    return list(output) if isinstance(output, tuple | list) and output else [output]


def as_scores(item: Any, rows: int) -> Tensor | None:
    """Rows x outputs, if that is the item's shape but for axes of size 1."""
    if not (isinstance(item, Tensor) and item.is_floating_point()):
        return None
    sizes = [size for size in item.shape if size != 1]
    return item.reshape(rows, -1) if [rows] * (rows > 1) in (sizes, sizes[:-1]) else None


def scores_of(output: Any, rows: int) -> Tensor:
    scores = as_scores(items_of(output)[0], rows)
    if scores is None:
        raise ModelError(
            "a model must return logits for each image in the batch: alone, first in a tuple, or named `logits`"
        )
    return scores


def check_tuple(output: Any, rows: int, labels: Tensor) -> None:
    """Features look like logits, but only logits get the labels right. Those are for the first rows."""
    first, *others = (scores for item in items_of(output) if (scores := as_scores(item, rows)) is not None)
    for other in others:
        ahead = right_answers(first, labels) - right_answers(other, labels)
        if ahead < 0 or (ahead == 0 and other.shape != first.shape):
            raise ModelError("the first item of the model's tuple may not be its logits; return the logits alone")


def right_answers(scores: Tensor, labels: Tensor) -> int:
    predictions = scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(1)
    return int((predictions[: len(labels)] == labels).sum())


def differ(first: Tensor, second: Tensor, share: float) -> bool:
    leading, places = first.topk(LEADING)
    return bool((leading - second.gather(1, places)).abs().max() > share * leading[leading > MASKED].abs().max())


def check_gradient(slope: Tensor | None) -> None:
    if slope is not None and not slope.sum().isfinite():
        raise ModelError(
            "the model's gradient is NaN or infinite on some images, as that of a root or an angle is at 0; "
            "add a small number inside that function"
        )


def watched(images: Tensor) -> Tensor:
    """The same images. A gradient that reaches them is checked first."""
    images = images.view_as(images)
    if images.requires_grad:
        images.register_hook(check_gradient)
    return images


def finite_logits(logits: Tensor) -> Tensor:
    logits = logits.clamp(min=MASKED)
    if not logits.isfinite().all():
        raise ModelError("the model's logits are not finite: it gives NaN or infinity on some images")
    return logits


def slopes_of(model: Model, images: Tensor) -> Tensor:
    """For each image, the norm of the gradient of the leading class's lead."""
    leaf = images.clone().requires_grad_()
    return slope_of(model(leaf), leaf).flatten(1).norm(dim=1)


def slope_of(logits: Tensor, leaf: Tensor) -> Tensor:
    """The gradient of the leading classes' leads. The graph stays, as it must for the search."""
    leads = lead(logits, logits.argmax(1)).sum()
    slope = torch.autograd.grad(leads, leaf, retain_graph=True, allow_unused=True)[0] if leads.requires_grad else None
    if slope is None:
        raise ModelError("the model has no gradient; does it use no_grad, detach, NumPy or whole numbers?")
    return slope


def check_failures(model: Model, images: Tensor) -> None:
    """An image that withstood an attack is robust only if the attack had a gradient to follow."""
    if len(images) and not slopes_of(model, images).all():
        raise ModelError(
            "the model's gradient is zero on some images, so the attack could not work there; "
            "return logits, not probabilities, and do not round or threshold"
        )


def describe(images: Tensor) -> str:
    return f"{images.dtype} images of {tuple(images.shape[1:])} on {images.device} in a batch of {len(images)}"


@contextmanager
def trying(what: str) -> Iterator[None]:
    try:
        yield
    except ModelError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model can raise anything
        raise ModelError(f"{what}: {first_line(error)}") from error


class Classifier:
    """Logits from a model that has passed its trial."""

    def __init__(self, model: Callable[[Tensor], Any], images: Tensor, labels: Tensor) -> None:
        self.model = model
        self.gives_probabilities = False
        rows = torch.linspace(0, len(images) - 1, min(TRIAL_IMAGES, len(images))).long().to(images.device)
        noise = torch.rand(images[:1].shape, generator=torch.Generator().manual_seed(0)).to(images)
        trial = torch.cat([images[rows], noise])
        self.read_output(trial, labels[rows])
        if labels.min() < 0 or labels.max() >= self.classes:
            raise ValueError(f"labels must be from 0 to {self.classes - 1}")
        *own, of_noise = self.try_out(trial).tolist()
        self.slope = float(torch.tensor([slope for slope in own if slope] or [of_noise]).median())  # for a unit of norm
        if not self.slope:
            raise ModelError("the model's gradient is zero; does it round, or leave the graph?")

    @torch.no_grad()
    def read_output(self, trial: Tensor, labels: Tensor) -> None:
        """Find out what the model's output means."""
        with trying(f"the model cannot take {describe(trial)}, and the attack needs batches of every size"):
            output = self.model(trial.clone())
        scores = scores_of(output, len(trial))
        check_tuple(output, len(trial), labels)
        in_unit_range = bool(((scores >= 0) & (scores <= 1)).all())
        if scores.shape[1] == 1 and in_unit_range:
            raise ModelError("the model's one output may be a probability or a logit; return two logits instead")
        self.gives_probabilities = in_unit_range and bool(((scores.sum(1) - 1).abs() < SUM_ERROR).all())
        self.classes = max(2, scores.shape[1])
        self.first_logits = self.as_logits(scores.to(trial.dtype))

    def try_out(self, trial: Tensor) -> Tensor:
        """Two backward passes through a batch, and its first image alone. Gives each image's slope."""
        leaf = trial.clone().requires_grad_()
        with trying("the model's backward pass fails (a checkpoint inside it needs use_reentrant=False)"):
            logits = self(leaf)
            of_first = slope_of(logits[:1], leaf)
            slopes = slope_of(logits, leaf).flatten(1).norm(dim=1)
        if differ(self.first_logits, logits.detach(), SCATTER):
            raise ModelError("the model is random: two calls on the same images differ; fix its noise or its seed")
        with trying(f"the model cannot take {describe(trial[:1])}, and the attack needs batches of every size"):
            alone = self(trial[:1])
        if of_first[1:].any() or differ(self.first_logits[:1], alone.detach(), BATCH_SCATTER):
            raise ModelError(
                "an image's logits depend on the other images in its batch, as under batch statistics; "
                "freeze those, or let the model take the images one by one"
            )
        return slopes

    def as_logits(self, scores: Tensor) -> Tensor:
        if self.gives_probabilities:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        if scores.shape[1] == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], 1)
        return finite_logits(scores)

    def __call__(self, images: Tensor) -> Tensor:
        """For a gradient, black and white move just inside [0, 1], in case the model clamps."""
        nudge = INSIDE * ((images == 0).to(images) - (images == 1).to(images)) if images.requires_grad else 0
        output = self.model(watched(images) + nudge)  # a new tensor, which the model may change
        return self.as_logits(scores_of(output, len(images)).to(images.dtype))
