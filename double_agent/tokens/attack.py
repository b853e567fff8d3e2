"""The two token attacks, on a batch: the paper's sign steps, and a race between sets of patches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.inputs.attention import with_attention
from double_agent.inputs.borrow import borrowed
from double_agent.inputs.classifier import Classifier
from double_agent.inputs.tensors import checked_images, checked_labels, to_levels
from double_agent.solution import Clock, Model, Output, attention_drawn, gradient, soft_margin

METHODS = ("race", "paper")
PASSES = 101  # for each photo and attack: the clean photo's, and 100 more
PAPER_STEP = 0.1  # in pixel units
Loss = Callable[[Output, Tensor], Tensor]


class Course(NamedTuple):
    """How a race is run."""

    heats: tuple[tuple[int, int], ...]  # (sets of patches still racing, passes for each)
    momentum: float
    first_stride: float  # of a value's range. The stride falls on a cosine
    last_stride: float
    pull: float = 0  # the first weight of the attention in the loss
    pull_steps: int = 1  # over which it falls to 0


PLAIN_COURSE = Course(((8, 2), (4, 4), (2, 8), (1, 52)), momentum=0.5, first_stride=0.4, last_stride=0.1)
ATTENTION_COURSE = Course(((4, 5), (2, 8), (1, 64)), 0.6, first_stride=0.3, last_stride=0.05, pull=10, pull_steps=50)


class TokenResult(NamedTuple):
    images: Tensor  # in [0, 1]: the adversarial image where there is one, else the original
    clean_correct: Tensor
    broken: Tensor  # checked apart from the attack; a clean error counts as broken
    passes: Tensor  # model passes spent on each image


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
        return (self.per_patch((originals != images).float()) > 0).sum(1)


class Series(NamedTuple):
    """One method and threat at rising budgets. A break carries up to the larger ones."""

    method: str
    threat: Threat
    budgets: tuple[int, ...]
    fewest: bool = False

    @property
    def title(self) -> str:
        return self.method + " --unclipped" * self.threat.unclipped

    @property
    def stages(self) -> int:
        return len(self.budgets) + self.fewest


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

    def bound(self, values: Tensor, rows: Tensor) -> Tensor:
        return values if self.threat.unclipped else values.clamp(self.low[rows], self.high[rows])

    def probe(self, values: Tensor, rows: Tensor, loss: Loss, quick: Model | None = None) -> tuple[Tensor, Tensor]:
        """One pass, on the 8-bit image nearest to `values`. Gives the loss, which the attack raises, and its slope.

        A break that a `quick` stand-in reports must be confirmed by the model. A false alarm costs a pass.
        """
        self.clock.spend(len(rows))
        leaf = (values if self.threat.unclipped else to_levels(values)).detach().requires_grad_()
        output = with_attention(quick or self.model, leaf.clone())
        self.attentive = output.attention is not None
        labels = self.labels[rows]
        alarms = output.logits.argmax(1) != labels
        wrong = alarms.clone()
        if quick and alarms.any():
            wrong[alarms] = self.model(leaf.detach()[alarms]).argmax(1) != labels[alarms]
        self.passes[rows] += 1 + (alarms & ~wrong & (self.passes[rows] < PASSES - 1))
        self.found[rows[wrong]], self.standing[rows[wrong]] = leaf.detach()[wrong], False
        losses = loss(output, labels)
        return losses.detach(), torch.zeros_like(leaf) if wrong.all() else gradient(losses, leaf)

    def mask(self, chosen: Tensor) -> Tensor:
        """From N x patches to N x 1 x H x W."""
        patch, (height, _) = self.threat.patch, self.images.shape[2:]
        grid = chosen.unflatten(1, (height // patch, -1))
        return grid.repeat_interleave(patch, 1).repeat_interleave(patch, 2)[:, None]

    def paper(self, budgets: Tensor, step: Tensor) -> None:
        """Up to 100 sign steps on the cross-entropy, in the patches with the largest gradient.

        The soft margin's gradient points the same way, and does not underflow when the model is very sure.
        """
        values, rows = self.images.clone(), self.live()
        _, slope = self.probe(values, rows, attack_loss)
        mask = self.mask(ranks(self.threat.per_patch(slope.square())) < budgets[:, None])
        for _ in range(PASSES - 1):
            values[rows] = self.bound(values[rows] + step * slope.sign() * mask[rows], rows)
            if not len(rows := self.live()):
                return
            _, slope = self.probe(values[rows], rows, attack_loss)

    def race(self, budgets: Tensor, quick: Model | None) -> None:
        """Several sets of patches get a few steps each, and those that raise the loss most get the rest."""
        everyone = self.live()
        _, slope = self.probe(self.images, everyone, attack_loss)
        course = ATTENTION_COURSE if self.attentive else PLAIN_COURSE
        # Saliency is the most that a patch could add to the loss within its bounds, were the model linear.
        gain = torch.maximum(slope * (self.high - self.images), slope * (self.low - self.images))
        place, size = ranks(self.threat.per_patch(gain)), budgets[:, None]
        # Every set shares the most salient half of the budget, and takes its other half from further down the list.
        shared, own = size // 2, size - size // 2
        turns = ((place - shared - i * own) % (place.shape[1] - shared) for i in range(course.heats[0][0]))
        masks = torch.stack([self.mask((place < shared) | (turn < own)) for turn in turns])
        values, momenta = self.images.repeat(len(masks), 1, 1, 1, 1), unit(slope * masks)
        scores, taken = slope.new_full((len(masks), len(slope)), -math.inf), 0
        for sets, steps in course.heats:
            for racer in scores.argsort(dim=0, descending=True, stable=True)[:sets]:
                for step in range(taken, taken + steps):
                    if not len(rows := self.live()):
                        return
                    at = racer[rows], rows
                    values[at] = self.bound(values[at] + self.stride(course, step, momenta[at], masks[at]), rows)
                    pull = course.pull * max(0, 1 - step / course.pull_steps)
                    loss, slope = self.probe(values[at], rows, partial(attack_loss, mask=masks[at], pull=pull), quick)
                    momenta[at] = course.momentum * momenta[at] + unit(slope * masks[at])
                    scores[at] = loss if pull else scores[at].maximum(loss)  # with a pull, steps do not compare
            taken += steps

    def stride(self, course: Course, step: int, momentum: Tensor, mask: Tensor) -> Tensor:
        """The momentum at RMS 1, clipped, times a length that falls on a cosine."""
        share = (1 + math.cos(math.pi * step / sum(steps for _, steps in course.heats))) / 2
        direction = unit(momentum) * (mask.sum((1, 2, 3), keepdim=True) * momentum.shape[1]).sqrt()
        length = course.last_stride + share * (course.first_stride - course.last_stride)
        return self.span * length * direction.clamp(-1, 1)


def unit(values: Tensor) -> Tensor:
    return F.normalize(values.flatten(-3), dim=-1, eps=1e-30).view(values.shape)


def ranks(saliency: Tensor) -> Tensor:
    """Each patch's place, from 0 for the most salient."""
    return saliency.argsort(dim=1, descending=True, stable=True).argsort(1)


def attack_loss(output: Output, labels: Tensor, mask: Tensor | None = None, pull: float = 0) -> Tensor:
    """A token that the class token attends to can decide the prediction, so the attacked tokens draw its attention."""
    loss = soft_margin(output.logits, labels)
    if not pull or mask is None or output.attention is None:
        return loss
    _, blocks, tokens = output.attention.shape
    down = max(1, round(math.sqrt(tokens * mask.shape[2] / mask.shape[3])))
    if tokens % down:  # the tokens do not tile this input
        return loss
    cover = F.adaptive_avg_pool2d(mask.float(), (down, tokens // down)).flatten(2)
    attacked = output._replace(attention=(output.attention * cover).sum(2, keepdim=True))
    return loss + pull * attention_drawn(attacked, range(blocks))[:, 0]


@torch.no_grad()
def verify(model: Model, originals: Tensor, images: Tensor, labels: Tensor, budgets: Tensor, threat: Threat) -> Tensor:
    """Whether each image is within the budget, is a real 8-bit image, and is misclassified in a batch of its own."""
    allowed = threat.changed(originals, images) <= budgets
    if not threat.unclipped:
        levels = ((images - originals) * 255).round().abs().amax((1, 2, 3))
        allowed &= (images == to_levels(images).clamp(0, 1)).flatten(1).all(1) & (levels <= (threat.linf or 255))
    logits = torch.cat([model(image[None].clone()) for image in images])
    return allowed & (logits.argmax(1) != labels) & ~logits.isnan().any(1)


def attack_batch(
    model: Model,
    images: Tensor,
    labels: Tensor,
    budgets: Tensor,
    threat: Threat,
    method: str,
    step: Tensor,
    clock: Clock,
    quick: Model | None = None,
) -> TokenResult:
    """`images` hold 8-bit values, `budgets` has each one's patches, and `quick` is the model in low precision."""
    attack = Attack(model, images, labels, threat, clock)
    if method == "paper":
        attack.paper(budgets, step.to(images).view(-1, 1, 1))
    else:
        attack.race(budgets, None if threat.linf else quick)  # bfloat16 cannot tell neighbouring grey levels apart
    broken, found = ~attack.standing, attack.found
    if len(rows := broken.nonzero()[:, 0]):
        broken[rows] = verify(model, images[rows], found[rows], labels[rows], budgets[rows], threat)
    found[~broken] = images[~broken]
    return TokenResult(found, ~(broken & (attack.passes == 1)), broken, attack.passes)


def token_attack(
    model: Model,
    images: Any,
    labels: Any,
    *,
    budget: int = 1,
    patch: int = 16,
    method: str = "race",
    linf: int | None = None,
    unclipped: bool = False,
    step: float | Sequence[float] = PAPER_STEP,
    batch_size: int = 16,
) -> TokenResult:
    """Try to break each image by changing at most `budget` patches of a `patch` x `patch` grid.

    `model` maps a batch in [0, 1] to logits. The N x C x H x W `images` are first rounded to 8 bits.
    `linf` limits each value's change, in grey levels. `step` is for `method="paper"`, in pixel units, and
    may differ by channel. `unclipped` lifts every bound on the values, as the paper's code does.
    """
    if not all(isinstance(number, Integral) for number in (budget, patch, batch_size)):
        raise ValueError("budget, patch and batch_size must be whole numbers")
    threat = Threat(patch, linf, unclipped)
    images = checked_images(images, model)
    labels = checked_labels(labels, images)
    if images.ndim != 4:
        raise ValueError(f"images must be N x C x H x W, not {tuple(images.shape)}")
    if not 1 <= budget <= (count := threat.patches(*images.shape[2:])):
        raise ValueError(f"budget must be from 1 to the {count} patches that there are")
    if method not in METHODS or batch_size < 1 or (linf is not None and (linf < 1 or linf % 1)):
        raise ValueError("method must be race or paper, and linf and batch_size must be whole numbers from 1")
    with borrowed(images.device, model) as (model,):
        model = Classifier(model, to_levels(images))
        model.check_labels(labels)
        parts = [
            attack_batch(model, x, y, torch.full_like(y, budget), threat, method, torch.tensor(step), Clock())
            for x, y in zip(to_levels(images).split(batch_size), labels.split(batch_size), strict=True)
        ]
        return TokenResult(*map(torch.cat, zip(*parts, strict=True)))
