"""Our token attack: sets of patches race each other, and the one that raises the loss most gets the most steps.

Every set shares the most salient half of the budget, and takes its other half from further down the list.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.decay import on_cosine
from double_agent.inputs.attention import grid_of
from double_agent.solution import Model, Output, attention_drawn, gradient
from double_agent.tokens.batch import Attack, margin_loss, ranks

Stages = tuple[tuple[int, int], ...]  # (sets of patches, passes)
SIEVE = ((64, 3), (32, 3), (16, 3), (8, 3), (4, 3))  # with all the sets in one image
SIEVE_STRIDE = 0.5
SIEVE_MEMORY = 0.5  # the weight of the earlier passes in a patch's saliency
FINALISTS = 3  # the sets that join the race from the sieve
FINALIST_STEPS = 3  # alone, before they are set against the others
LEAST_SLOPE = 1e-30


class Course(NamedTuple):
    """How a race is run."""

    heats: Stages
    momentum: float
    first_stride: float  # of a value's range. The stride falls on a cosine
    last_stride: float
    sieve: bool = False  # whether one follows the first heat
    centre: float = 0  # how much a patch's place counts: more of a CNN's last features see the middle than the edge
    temperature: float = 1  # of the logits. Below 1, the leading rival is not lost among a thousand small ones
    overrun: float = 0  # how far a value may run past its bound, so that one stray gradient does not pull it back
    blur: float = 0  # the first weight of the neighbours' mean in a step: a CNN's gradient is noisy from pixel to pixel
    pull: float = 0  # the first weight of the attention in the loss
    early_steps: int = 50  # over which the blur and the pull fall to 0


ATTENTION_COURSE = Course(((4, 5), (2, 8), (1, 64)), 0.6, first_stride=0.3, last_stride=0.05, pull=10)
PLAIN_COURSE = Course(
    heats=((1, 4), (2, 4), (1, 64)),
    momentum=0.8,
    first_stride=0.7,
    last_stride=0.03,
    sieve=True,
    centre=1,
    temperature=0.5,
    overrun=0.2,
    blur=1.5,
)


class Start(NamedTuple):
    """Where racers begin."""

    values: Tensor
    momentum: Tensor
    place: Tensor  # each patch's, from 0 for the most salient


class Field(NamedTuple):
    """The racers: each tensor is racers x photos x ..."""

    masks: Tensor
    values: Tensor
    momenta: Tensor
    scores: Tensor


def pulling_loss(output: Output, labels: Tensor, mask: Tensor, course: Course) -> Tensor:
    """A token that the class token attends to can decide the prediction, so the attacked tokens draw its attention."""
    loss = margin_loss(output, labels, course.temperature)
    if not course.pull or output.attention is None:
        return loss
    _, blocks, tokens = output.attention.shape
    cover = F.adaptive_avg_pool2d(mask.float(), grid_of(tokens, mask)).flatten(2)
    attacked = output._replace(attention=(output.attention * cover).sum(2, keepdim=True))
    return loss + course.pull * attention_drawn(attacked, range(blocks))[:, 0]


def off_centre(attack: Attack) -> Tensor:
    """Each patch's squared distance from the middle, where that of an edge is 1."""
    axes = (torch.linspace(-1, 1, size // attack.threat.patch) for size in attack.images.shape[2:])
    return torch.cartesian_prod(*axes).square().sum(1).to(attack.images)


def saliency(attack: Attack, course: Course, slope: Tensor, rows: Tensor) -> Tensor:
    """The most that each patch could add to the loss within its bounds, were the model linear, weighted by place."""
    rise = attack.high[rows] - attack.images[rows]
    fall = attack.low[rows] - attack.images[rows]
    gain = attack.threat.per_patch(torch.maximum(slope * rise, slope * fall))
    return gain * (-course.centre * off_centre(attack)).exp()


def levelled(attack: Attack, values: Tensor) -> Tensor:
    """With a root mean square of 1 in every patch."""
    values = values / (values.abs().amax((1, 2, 3), keepdim=True) + LEAST_SLOPE)  # or the squares could underflow
    mean_square = attack.threat.per_patch(values.square()) / (values.shape[1] * attack.threat.patch**2)
    return values / attack.spread(mean_square.sqrt() + LEAST_SLOPE)


def stepped(
    attack: Attack, course: Course, rows: Tensor, values: Tensor, momentum: Tensor, mask: Tensor, stride: float
) -> Tensor:
    """One step inside the mask, and the clean photo outside it."""
    momentum = momentum * mask
    blurred = momentum + course.blur * F.avg_pool2d(momentum, 3, stride=1, padding=1)
    moved = values + stride * attack.span * levelled(attack, blurred).clamp(-1, 1)
    return torch.where(mask, attack.bound(moved, rows, course.overrun), attack.images[rows])


def sieve(attack: Attack, course: Course, budgets: Tensor, start: Start, quick: Model | None) -> Start:
    """Attack many patches at once, and keep dropping the less salient.

    Which patch is strongest shows only once it is attacked. A CNN's patches act nearly apart, so they can share passes.
    Those passes are over the budget, so a wrong prediction in one is no break.
    """
    values = start.values.clone()
    momentum = start.momentum.clone()
    place = start.place
    for sets, steps in SIEVE:
        pool = place < (budgets // 2 + sets * (budgets - budgets // 2))[:, None]
        mask = attack.spread(pool)
        score = values.new_zeros(place.shape)
        for _ in range(steps):
            if not len(rows := attack.live()):
                break
            values[rows] = stepped(attack, course, rows, values[rows], momentum[rows], mask[rows], SIEVE_STRIDE)
            leaf, output = attack.look(values[rows], rows, quick or attack.model)
            slope = gradient(margin_loss(output, attack.labels[rows], course.temperature), leaf)
            momentum[rows] = course.momentum * momentum[rows] + levelled(attack, slope)
            score[rows] = SIEVE_MEMORY * score[rows] + saliency(attack, course, slope, rows)
        place = ranks(torch.where(pool, score, -place))
    return Start(values, momentum, place)


def line_up(attack: Attack, budgets: Tensor, start: Start, racers: int) -> Field:
    shared = budgets[:, None] // 2
    own = budgets[:, None] - shared
    turns = [(start.place - shared - number * own) % (start.place.shape[1] - shared) for number in range(racers)]
    masks = torch.stack([attack.spread((start.place < shared) | (turn < own)) for turn in turns])
    scores = start.values.new_full((racers, len(budgets)), -math.inf)
    return Field(masks, start.values.repeat(racers, 1, 1, 1, 1), start.momentum * masks, scores)


def heat(attack: Attack, course: Course, field: Field, racers: int, steps: range, quick: Model | None) -> Field:
    """Each photo's best racers, after these steps of the course."""
    photos = torch.arange(len(attack.images), device=attack.images.device)
    best = field.scores.argsort(dim=0, descending=True, stable=True)[:racers]
    field = Field(*(column[best, photos] for column in field))
    all_steps = sum(count for _, count in course.heats)
    for mask, values, momentum, score in zip(*field, strict=True):
        for step in steps:
            if not len(rows := attack.live()):
                return field
            stride = on_cosine(course.first_stride, course.last_stride, step / all_steps)
            early = max(0, 1 - step / course.early_steps)
            now = course._replace(blur=early * course.blur, pull=early * course.pull)
            values[rows] = stepped(attack, now, rows, values[rows], momentum[rows], mask[rows], stride)
            aim = partial(pulling_loss, mask=mask[rows], course=now)
            loss, slope = attack.probe(values[rows], rows, aim, quick)
            momentum[rows] = course.momentum * momentum[rows] + levelled(attack, slope * mask[rows])
            score[rows] = loss if now.pull else score[rows].maximum(loss)  # with a pull, steps do not compare
    return field


def race(attack: Attack, budgets: Tensor, quick: Model | None) -> None:
    everyone = attack.live()
    _, slope = attack.probe(attack.images, everyone)
    course = ATTENTION_COURSE if attack.attentive else PLAIN_COURSE
    start = Start(attack.images, levelled(attack, slope), ranks(saliency(attack, course, slope, everyone)))

    (racers, taken), *later_heats = course.heats
    field = heat(attack, course, line_up(attack, budgets, start, racers), racers, range(taken), quick)
    if course.sieve:  # it can drop the very patch that is best alone, so the first heat's racers stay in
        finalists = line_up(attack, budgets, sieve(attack, course, budgets, start, quick), FINALISTS)
        finalists = heat(attack, course, finalists, FINALISTS, range(FINALIST_STEPS), quick)
        field = Field(*map(torch.cat, zip(field, finalists, strict=True)))
    for racers, steps in later_heats:
        field = heat(attack, course, field, racers, range(taken, taken + steps), quick)
        taken += steps
