"""Our token attack: sets of patches race each other, and the one that raises the loss most gets the most steps.

Every set shares the most salient half of the budget, and takes its other half from further down the list.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.solution import Model, Output, attention_drawn, gradient
from double_agent.tokens.batch import Attack, margin_loss, ranks

Stages = tuple[tuple[int, int], ...]  # (sets of patches, passes)
SIEVE_STRIDE = 0.5
SIEVE_MEMORY = 0.5  # the weight of the earlier passes in a patch's saliency
LEAST_SLOPE = 1e-30


class Course(NamedTuple):
    """How a race is run."""

    heats: Stages
    momentum: float
    first_stride: float  # of a value's range. The stride falls on a cosine
    last_stride: float
    sieve: Stages = ()  # before the heats, with all the sets in one image
    overrun: float = 0  # how far a value may run past its bound, so that one stray gradient does not pull it back
    blur: float = 0  # the weight of the neighbours' mean in a step: a CNN's gradient is noisy from pixel to pixel
    pull: float = 0  # the first weight of the attention in the loss
    pull_steps: int = 1  # over which it falls to 0


SIEVE = ((1, 2), (32, 3), (16, 3), (8, 3), (4, 3))  # the first two passes catch the photos that fall at once
PLAIN_COURSE = Course(((3, 4), (1, 74)), 0.8, first_stride=0.55, last_stride=0.07, sieve=SIEVE, overrun=0.35, blur=1)
ATTENTION_COURSE = Course(((4, 5), (2, 8), (1, 64)), 0.6, first_stride=0.3, last_stride=0.05, pull=10, pull_steps=50)


def pulling_loss(output: Output, labels: Tensor, mask: Tensor, pull: float) -> Tensor:
    """A token that the class token attends to can decide the prediction, so the attacked tokens draw its attention."""
    loss = margin_loss(output, labels)
    if not pull or output.attention is None:
        return loss
    _, blocks, tokens = output.attention.shape
    down = max(1, round(math.sqrt(tokens * mask.shape[2] / mask.shape[3])))
    if tokens % down:  # the tokens do not tile this input
        return loss
    cover = F.adaptive_avg_pool2d(mask.float(), (down, tokens // down)).flatten(2)
    attacked = output._replace(attention=(output.attention * cover).sum(2, keepdim=True))
    return loss + pull * attention_drawn(attacked, range(blocks))[:, 0]


def saliency(attack: Attack, slope: Tensor, rows: Tensor) -> Tensor:
    """The most that each patch could add to the loss within its bounds, were the model linear."""
    rise = attack.high[rows] - attack.images[rows]
    fall = attack.low[rows] - attack.images[rows]
    return attack.threat.per_patch(torch.maximum(slope * rise, slope * fall))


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


def sieve(
    attack: Attack, course: Course, budgets: Tensor, slope: Tensor, quick: Model | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Attack many patches at once, and keep dropping the less salient. Gives their values, momentum and places.

    Which patch is strongest shows only once it is attacked. A CNN's patches act nearly apart, so they can share passes.
    """
    values = attack.images.clone()
    momentum = levelled(attack, slope)
    place = ranks(saliency(attack, slope, torch.arange(len(slope), device=slope.device)))
    for sets, steps in course.sieve:
        pool = place < (budgets // 2 + sets * (budgets - budgets // 2))[:, None]
        mask = attack.spread(pool)
        score = slope.new_zeros(place.shape)
        for _ in range(steps):
            if not len(rows := attack.live()):
                return values, momentum, place
            values[rows] = stepped(attack, course, rows, values[rows], momentum[rows], mask[rows], SIEVE_STRIDE)
            if sets == 1:
                _, slope = attack.probe(values[rows], rows, quick=quick)
            else:  # over the budget, so a wrong prediction is no break
                leaf, output = attack.look(values[rows], rows, quick or attack.model)
                slope = gradient(margin_loss(output, attack.labels[rows]), leaf)
            momentum[rows] = course.momentum * momentum[rows] + levelled(attack, slope)
            score[rows] = SIEVE_MEMORY * score[rows] + saliency(attack, slope, rows)
        place = ranks(torch.where(pool, score, -place))
    return values, momentum, place


def race(attack: Attack, budgets: Tensor, quick: Model | None) -> None:
    _, slope = attack.probe(attack.images, attack.live())
    course = ATTENTION_COURSE if attack.attentive else PLAIN_COURSE
    start, momentum, place = sieve(attack, course, budgets, slope, quick)

    shared = budgets[:, None] // 2
    own = budgets[:, None] - shared
    turns = [(place - shared - number * own) % (place.shape[1] - shared) for number in range(course.heats[0][0])]
    masks = torch.stack([attack.spread((place < shared) | (turn < own)) for turn in turns])
    values = start.repeat(len(masks), 1, 1, 1, 1)
    momenta = momentum * masks
    scores = slope.new_full((len(masks), len(slope)), -math.inf)
    all_steps = sum(steps for _, steps in course.heats)
    taken = 0
    for sets, steps in course.heats:
        for racer in scores.argsort(dim=0, descending=True, stable=True)[:sets]:
            for step in range(taken, taken + steps):
                if not len(rows := attack.live()):
                    return
                at = racer[rows], rows
                early = (1 + math.cos(math.pi * step / all_steps)) / 2
                stride = course.last_stride + early * (course.first_stride - course.last_stride)
                pull = course.pull * max(0, 1 - step / course.pull_steps)
                values[at] = stepped(attack, course, rows, values[at], momenta[at], masks[at], stride)
                loss, slope = attack.probe(values[at], rows, partial(pulling_loss, mask=masks[at], pull=pull), quick)
                momenta[at] = course.momentum * momenta[at] + levelled(attack, slope * masks[at])
                scores[at] = loss if pull else scores[at].maximum(loss)  # with a pull, steps do not compare
        taken += steps
