"""A batch under a token attack: what may change, the passes spent, and the breaks found."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.inputs.attention import with_attention
from double_agent.inputs.tensors import to_levels
from double_agent.solution import Clock, Model, Output, gradient, soft_margin

PASSES = 101  # for each photo and attack: the clean photo's, and 100 more
SAME_LEVEL = 0.001  # values that are nearer than this, in grey levels, differ by rounding errors alone
Loss = Callable[[Output, Tensor], Tensor]


class Threat(NamedTuple):
    """What the attacker may do, besides the number of patches."""

    patch: int = 16
    linf: int | None = None  # the most grey levels that a value may move
    unclipped: bool = False  # as the authors' code: no pixel bounds, no rounding, and no effect from `linf`

    def patches(self, height: int, width: int) -> int:
        if self.patch < 1 or height % self.patch or width % self.patch:
            raise ValueError(f"a patch size of {self.patch} does not divide the {height} x {width} input")
        return (height // self.patch) * (width // self.patch)

    def per_patch(self, values: Tensor) -> Tensor:
        """N x patches: the sum over each patch."""
        return F.avg_pool2d(values.sum(1, keepdim=True), self.patch, divisor_override=1).flatten(1)

    def changed(self, originals: Tensor, images: Tensor) -> Tensor:
        moved = 255 * (images - originals).abs() > SAME_LEVEL
        return (self.per_patch(moved.float()) > 0).sum(1)

    def spread(self, values: Tensor, height: int) -> Tensor:
        """From N x patches to N x 1 x H x W."""
        grid = values.unflatten(1, (height // self.patch, -1))
        return grid.repeat_interleave(self.patch, 1).repeat_interleave(self.patch, 2)[:, None]


def ranks(saliency: Tensor) -> Tensor:
    """Each patch's place, from 0 for the most salient."""
    return saliency.argsort(dim=1, descending=True, stable=True).argsort(1)


def margin_loss(output: Output, labels: Tensor, temperature: float = 1) -> Tensor:
    """Its gradient points as the cross-entropy's does, but does not underflow when the model is very sure."""
    return temperature * soft_margin(output.logits / temperature, labels)


class Attack:
    """One batch under attack. A photo leaves the batch at its first wrong prediction."""

    def __init__(self, model: Model, images: Tensor, labels: Tensor, threat: Threat, clock: Clock) -> None:
        self.model = model
        self.images = images
        self.labels = labels
        self.threat = threat
        self.clock = clock
        self.attentive = False  # whether the model has a class token's attention to draw, as the first pass shows
        self.found = images.clone()
        self.passes = torch.zeros_like(labels)
        self.standing = torch.ones_like(labels, dtype=torch.bool)
        reach = 1 if threat.linf is None or threat.unclipped else min(threat.linf / 255, 1)
        self.low = (images - reach).clamp(0, 1)
        self.high = (images + reach).clamp(0, 1)
        self.span = min(2 * reach, 1)

    def live(self) -> Tensor:
        return (self.standing & (self.passes < PASSES)).nonzero()[:, 0]

    def bound(self, values: Tensor, rows: Tensor, beyond: float = 0) -> Tensor:
        """Within the threat's bounds, or at most this share of their span beyond them."""
        more = beyond * self.span
        return values if self.threat.unclipped else values.clamp(self.low[rows] - more, self.high[rows] + more)

    def spread(self, values: Tensor) -> Tensor:
        return self.threat.spread(values, self.images.shape[2])

    def look(self, values: Tensor, rows: Tensor, model: Model) -> tuple[Tensor, Output]:
        """The forward half of a pass, on the allowed 8-bit image nearest to `values`."""
        self.clock.spend(len(rows))
        self.passes[rows] += 1
        leaf = (values if self.threat.unclipped else to_levels(self.bound(values, rows))).detach().requires_grad_()
        output = with_attention(model, leaf.clone())
        self.attentive = output.attention is not None
        return leaf, output

    def probe(
        self, values: Tensor, rows: Tensor, loss: Loss = margin_loss, quick: Model | None = None
    ) -> tuple[Tensor, Tensor]:
        """One pass on images within the budget. Gives the loss, which the attack raises, and its slope.

        A break that a `quick` stand-in reports must be confirmed by the model. A false alarm costs a pass.
        """
        leaf, output = self.look(values, rows, quick or self.model)
        labels = self.labels[rows]
        alarms = output.logits.argmax(1) != labels
        wrong = alarms.clone()
        if quick and alarms.any():
            wrong[alarms] = self.model(leaf.detach()[alarms]).argmax(1) != labels[alarms]
        self.passes[rows] += alarms & ~wrong & (self.passes[rows] < PASSES)
        self.found[rows[wrong]] = leaf.detach()[wrong]
        self.standing[rows[wrong]] = False
        losses = loss(output, labels)
        return losses.detach(), torch.zeros_like(leaf) if wrong.all() else gradient(losses, leaf)
