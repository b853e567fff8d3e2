"""Answers in whole grey levels. Rounding a float answer would wipe it out: most of its values are far below a level."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.pair.rounds import LATER_LEVEL_STEPS, LEVEL_STEPS, pair_round
from double_agent.solution import (
    ANY,
    NEAR,
    TINY,
    Answer,
    OutOfTime,
    Plan,
    Problem,
    View,
    as_answers,
    ask,
    indices,
    linearise,
    project,
    stack_deltas,
)

OVERTIME = 24  # further steps for a row that has not succeeded yet
NEWEST_WEIGHT = 0.15  # in the running mean of the gradient, which is rough at the scale of a level
OVERSHOOT = 0.5  # of a miss
BOLDER = 1.3  # for each step of overtime
BISECTIONS = 14
WIDEST_SCALE = 2048  # over the least that moves a value at all


def snap(problem: Problem, delta: Tensor, level: Tensor) -> Tensor:
    """The least whole-level point that goes as far along delta: delta, scaled until its rounding does."""

    def rounded(scale: Tensor) -> Tensor:
        return (scale * delta).round_().mul_(level).clamp_(problem.low, problem.high)

    needed = delta.square().sum(1, keepdim=True)
    low = 0.5 / (delta.abs().amax(1, keepdim=True) + TINY)
    high = (WIDEST_SCALE * low).maximum(2 / level)  # fine levels need no more than the plain rounding
    for _ in range(BISECTIONS):
        middle = (low * high).sqrt()
        enough = rounded(middle).mul_(delta).sum(1, keepdim=True) >= needed
        low = torch.where(enough, low, middle)
        high = torch.where(enough, middle, high)
    return rounded(high)


def walk_on_levels(problem: Problem, delta: Tensor, level: Tensor, steps: int) -> list[Answer]:
    """Each step takes the least whole-level point behind the linearised boundary. The smallest success is kept.

    `level` is a column, with what one grey level comes to in each row of delta.
    """
    best = torch.zeros_like(delta)
    norms = delta.new_full(problem.labels.shape, math.inf)
    guarded = problem.guarded.clone()
    rivals = torch.full_like(problem.labels, ANY)
    mean = F.normalize(delta)
    rows = torch.arange(len(delta), device=delta.device)
    spare = problem.fool.judges[-1].doubt
    with suppress(OutOfTime):
        for step in range(steps + OVERTIME):
            part = replace(problem, guarded=guarded)[rows]
            delta = snap(part, delta, level[rows])
            planes, rivals[rows] = linearise(part, delta, rivals[rows])

            hopeful = indices((planes.margins[:, 0] >= spare) & (delta.norm(dim=1) < norms[rows]))
            fooled, kept = judged(part[hopeful], delta[hopeful])
            planes.margins[hopeful, 0] = planes.margins[hopeful, 0].minimum(fooled + spare)  # a quick form may err
            guarded[rows[hopeful]] |= kept < NEAR
            better = hopeful[(fooled >= 0) & (kept >= 0)]
            best[rows[better]] = delta[better]
            norms[rows[better]] = delta[better].norm(dim=1)

            if not step:  # a small answer points along the normal, and has a smoother record of it than one pass
                mean = mean * planes.normals[:, 0].norm(dim=1, keepdim=True)
            mean[rows] = mean[rows].lerp(planes.normals[:, 0], NEWEST_WEIGHT)
            planes.normals[:, 0] = mean[rows]
            miss = (2 * spare - planes.margins).relu()
            overshoot = OVERSHOOT * BOLDER ** max(0, step - steps)
            planes = planes._replace(margins=planes.margins - overshoot * miss)
            delta = project(part, torch.zeros_like(delta), planes, 2 * spare)
            if step + 1 >= steps:
                again = indices(norms[rows].isinf())
                rows = rows[again]
                delta = delta[again]
            if not len(rows):
                break
    return as_answers(problem, best, norms, guarded)


@torch.no_grad()
def judged(problem: Problem, delta: Tensor) -> tuple[Tensor, Tensor]:
    """The fooled model's margins and the kept one's. A model with one form has told its own in the walk's pass."""
    fool_judges = () if problem.fool.quick is problem.fool.exact else problem.fool.judges
    asked = len(delta) and (fool_judges or problem.keep.judges)
    inputs = problem.view.true_view(delta, problem.ids) if asked else delta
    question = inputs, problem.labels, problem.clock
    return ask(fool_judges, -1, *question), ask(problem.keep.judges, +1, *question)


def level_round(problem: Problem, plan: Plan, answers: Sequence[Answer], level: Tensor, as_saved: View) -> list[Answer]:
    """A round in floats, and then a walk on whole levels, as the view `as_saved` shows them."""
    floats = pair_round(problem, plan, answers)
    results = [old._replace(raced=new.raced) for old, new in zip(answers, floats, strict=True)]
    rows = [row for row, answer in enumerate(floats) if answer.delta is not None]
    if rows:
        guarded = problem.guarded.new_tensor([answer.guarded for answer in floats])
        exact = plan not in LEVEL_STEPS  # the later rounds look for less than low precision can show
        part = replace(problem, view=as_saved, guarded=guarded, exact=exact)[problem.ids.new_tensor(rows)]
        delta = stack_deltas(part, [floats[row] for row in rows])
        found = walk_on_levels(part, delta, level[part.ids], LEVEL_STEPS.get(plan, LATER_LEVEL_STEPS))
        for row, new in zip(rows, found, strict=True):
            results[row] = results[row].or_better(new)._replace(guarded=new.guarded)
    return results
