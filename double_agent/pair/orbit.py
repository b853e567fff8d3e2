"""Starts for a robust model, whose gradient is small and misleading: a jump to its linearised boundary overshoots.

These probes never jump. Each circles the photo on a sphere, whose radius creeps towards the boundary.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.decay import on_cosine
from double_agent.solution import ANY, Problem, Start, best_of, indices, linearise, pick, wrong_logits

RACE = ((9, 12), (3, 32), (1, 110))  # (probes still racing, steps for each)
GREAT_GAIN = 0.2  # of the norm so far
SECOND_LENGTH = 1.5  # of the second race, over the first
MOMENTUM = 0.6
FIRST_STRIDE = 1.0  # over the radius
LAST_STRIDE = 0.05
FIRST_CREEP = 0.1  # the share by which the radius changes in a step
LAST_CREEP = 0.005
UNPROVEN = 1.05  # the cost of a probe that never crossed the boundary, over its last radius


def on_sphere(problem: Problem, delta: Tensor, radius: Tensor) -> Tensor:
    inside = delta.clamp(problem.low, problem.high)
    return (radius[:, None] * F.normalize(inside)).clamp(problem.low, problem.high)


def orbit(problem: Problem, start: Start, steps: int) -> Start:
    """Raise the margins on a sphere that shrinks after a success, and grows after a miss. Gives the least success."""
    delta, rivals, radius = start
    best = delta
    smallest = torch.full_like(radius, math.inf)
    velocity = torch.zeros_like(delta)
    for step in range(steps):
        planes, _ = linearise(problem, delta, rivals)
        success = planes.margins.amin(1) > 0
        better = success & (delta.norm(dim=1) < smallest)
        best = torch.where(better[:, None], delta, best)
        smallest = torch.where(better, delta.norm(dim=1), smallest)

        slope = pick(planes.normals, planes.margins.argmin(1))
        blocked = torch.where(slope < 0, delta <= problem.low, delta >= problem.high)
        velocity = MOMENTUM * velocity + F.normalize(slope * ~blocked)
        stride = on_cosine(FIRST_STRIDE, LAST_STRIDE, step / steps)
        creep = on_cosine(FIRST_CREEP, LAST_CREEP, step / steps)
        radius = radius * torch.where(success, 1 - creep, 1 + creep)
        delta = on_sphere(problem, delta + stride * radius[:, None] * F.normalize(velocity), radius)
    crossed = smallest.isfinite()
    cost = torch.where(crossed, smallest, UNPROVEN * radius)
    return Start(torch.where(crossed[:, None], best, delta), torch.full_like(rivals, ANY), cost)


def race(problem: Problem, radius: Tensor, generator: torch.Generator, length: float) -> Start:
    """A probe from noise towards each of the likeliest wrong classes. Gives the winner."""
    with torch.no_grad():
        logits = problem.run(problem.fool, torch.zeros_like(problem.low)).logits
    likeliest = wrong_logits(logits, problem.labels).argsort(dim=1, descending=True)[:, :-1]
    starts = []
    for number in range(RACE[0][0]):
        noise = torch.randn(problem.low.shape[1], generator=generator).to(problem.low)  # the same for every row
        rivals = likeliest[:, number % likeliest.shape[1]]
        starts.append(Start(on_sphere(problem, radius[:, None] * F.normalize(noise, dim=0), radius), rivals, radius))
    for probes, steps in RACE:
        starts = [orbit(problem, start, round(length * steps)) for start in best_of(starts, probes)]
    return starts[0]


def best_orbit(problem: Problem, radius: Tensor) -> Start:
    """Where a race gains much on the norm so far, the ground is rough, and another from new noise may gain more."""
    generator = torch.Generator().manual_seed(0)
    best = race(problem, radius, generator, length=1)
    rows = indices(best.cost < (1 - GREAT_GAIN) * radius)
    if len(rows):
        again = race(problem[rows], best.cost[rows], generator, SECOND_LENGTH)
        better = again.cost < best.cost[rows]
        for column, values in zip(best, again, strict=True):
            column[rows[better]] = values[better]
    return best
