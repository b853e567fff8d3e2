"""A search that never jumps: it climbs the margin on a sphere round the photo, whose radius creeps to the boundary.

The logits of many models are flat and then fall off a cliff, so a jump to the linearised boundary overshoots.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.decay import on_cosine
from double_agent.solution import ANY, TINY, OutOfTime, Problem, Start, gradient, indices, lead, pick, soft_margin

FIRST_RADIUS = 0.05  # of the distance to the linearised boundary
MOMENTUM = 0.5
FIRST_STRIDE = 1.0  # a stride is a share of the radius
LAST_STRIDE = 0.04
BOLDNESS = 1.25  # the longest stride, for each unit of footing
FOOTING_RATE = 0.5  # the newest alignment's weight in the footing
WARMTH = 0.15  # the wrong classes' temperature, for each unit of margin: far from the boundary, many have a say
LEAST_TEMPERATURE = 0.01
FIRST_GROWTH = 0.04  # the most that the radius grows in a step until the first success, on rough ground
LAST_GROWTH = 0.15  # the same, once the time is up
SMOOTH_GROWTH = 0.8  # and how much more on smooth ground
FIRST_CREEP = 0.06  # the most that it grows after the first success
LAST_CREEP = 0.007
MOST_SHRINK = 0.25
LEAST_ALIGNMENT = 0.3  # in a guess of the way to the boundary, since turning gains margin too
EAGERNESS = 1.5  # the share of that way that a step takes, until the first success
CAUTION = 0.7  # and after it
SMOOTHNESS_POWER = 4  # of the alignment: only ground that is nearly flat counts as smooth
SPIKINESS = 3  # the power of the noise: a robust model ignores a small change, so a few values must move far


class Leg(NamedTuple):
    """One climb. Its strides shrink as its time passes, and that passes faster where the ground is smooth."""

    steps: int  # on rough ground
    smooth_steps: int
    noise: float = 0  # at first, beside the gradient. It finds the slopes that lie behind flat ground
    survivors: int = 1  # in a race: how many of the best go on
    overtime: int = 0  # further steps for a row that has had no success


class Climbed(NamedTuple):
    end: Start  # the smallest success, or else the last point. The cost is its norm, or a guess of one
    steps: Tensor


class Ground(NamedTuple):
    """What one pass shows of the place where each row stands."""

    margin: Tensor  # in the worse of the two models
    uphill: Tensor  # of norm 1, with no part that the box blocks
    alignment: Tensor  # the cosine between that and delta. It is near 1 where the ground is smooth
    steepness: Tensor

    def distance(self, aim: float) -> Tensor:
        """How much further out this margin seems to lie."""
        return (aim - self.margin) / (self.steepness * self.alignment.clamp(min=LEAST_ALIGNMENT))


def look(problem: Problem, delta: Tensor, rivals: Tensor) -> Ground:
    leaf = delta.detach().requires_grad_()
    logits = problem.run(problem.fool, leaf).logits
    margin = -lead(logits.detach(), problem.labels)
    temperature = LEAST_TEMPERATURE + WARMTH * margin.abs()
    to_any = temperature * soft_margin(logits / temperature[:, None], problem.labels)
    to_rival = pick(logits, rivals) - pick(logits, problem.labels)
    kept = problem.kept_lead(leaf)
    gain = torch.where(kept < margin, kept, torch.where(rivals == ANY, to_any, to_rival))
    slope = gradient(gain, leaf)
    blocked = torch.where(slope < 0, delta <= problem.low, delta >= problem.high)
    steepness = slope.masked_fill_(blocked, 0).norm(dim=1) + TINY
    uphill = slope / steepness[:, None]
    alignment = (uphill * delta).sum(1) / (delta.norm(dim=1) + TINY)
    return Ground(margin.minimum(kept.detach()), uphill, alignment.relu(), steepness)


def noise_like(delta: Tensor, generator: torch.Generator) -> Tensor:
    """Of norm 1. It is the same in every row and on every device, so a result does not depend on the batch."""
    return F.normalize(torch.randn(1, delta.shape[1], generator=generator) ** SPIKINESS).to(delta)


def on_sphere(problem: Problem, delta: Tensor, radius: Tensor) -> Tensor:
    inside = (radius[:, None] * F.normalize(delta)).clamp(problem.low, problem.high)
    return (radius[:, None] * F.normalize(inside)).clamp(problem.low, problem.high)


def next_radius(radius: Tensor, ground: Ground, aim: float, done: Tensor, crossed: Tensor) -> Tensor:
    """Towards where the boundary seems to be, but by no more than the ground and the time allow."""
    way = ground.distance(aim) / (radius + TINY)
    most = on_cosine(FIRST_GROWTH, LAST_GROWTH, done) + SMOOTH_GROWTH * ground.alignment**SMOOTHNESS_POWER
    searching = (EAGERNESS * way + 2 * LAST_CREEP).minimum(most)
    settling = (CAUTION * way).minimum(on_cosine(FIRST_CREEP, LAST_CREEP, done))
    growth = torch.where(crossed, settling, searching).clamp(min=-MOST_SHRINK)
    first = FIRST_RADIUS * ground.margin.abs() / ground.steepness
    return torch.where(radius > 0, (1 + growth) * radius, first)


def outward(problem: Problem, start: Start, leg: Leg, generator: torch.Generator) -> Climbed:
    """A start of zeros begins well inside the boundary. A row leaves when its time is up."""
    spare = problem.fool.judges[-1].doubt
    ends = start.delta.clone()
    costs = torch.full_like(start.cost, math.inf)
    crossed = torch.zeros_like(problem.guarded)
    steps = torch.zeros_like(problem.labels)
    rows = torch.arange(len(ends), device=ends.device)
    delta = start.delta
    velocity = torch.zeros_like(delta)
    done = torch.zeros_like(costs)
    footing = torch.ones_like(costs)  # the alignment of late. Where that is low, long strides only stumble
    with suppress(OutOfTime):
        for step in range(leg.steps + leg.overtime):
            ground = look(problem, delta, start.rivals[rows])
            steps[rows] += 1

            # Remember the smallest success, or until there is one, the latest point.
            radius = delta.norm(dim=1)
            success = ground.margin >= spare
            better = ~crossed[rows] | (success & (radius < costs[rows]))
            ends[rows[better]] = delta[better]
            costs[rows[better]] = torch.where(success, radius, radius + ground.distance(2 * spare))[better]
            crossed[rows] |= success

            # Turn uphill, and move onto the next sphere.
            velocity = MOMENTUM * velocity + ground.uphill
            if leg.noise:
                velocity += on_cosine(leg.noise, 0, done)[:, None] * noise_like(delta, generator)
            footing = footing.lerp(ground.alignment, FOOTING_RATE)
            stride = on_cosine(FIRST_STRIDE, LAST_STRIDE, done).minimum(LAST_STRIDE + BOLDNESS * footing)
            turned = F.normalize(delta) + stride[:, None] * F.normalize(velocity)
            delta = on_sphere(problem, turned, next_radius(radius, ground, 2 * spare, done, crossed[rows]))

            # Let each row's time pass.
            rough_pace = (1 - done) / max(1, leg.steps - step)
            pace = rough_pace.maximum(ground.alignment**SMOOTHNESS_POWER / leg.smooth_steps)
            done = (done + pace).clamp(max=1)
            going = indices((done < 1) | ~crossed[rows])
            if len(going) < len(rows):
                problem = problem[going]
                rows, delta, velocity, done, footing = (part[going] for part in (rows, delta, velocity, done, footing))
            if not len(rows):
                break
    return Climbed(Start(ends, start.rivals, costs), steps)
