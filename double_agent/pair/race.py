"""Climbs from one start or from several, of which the best go on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from double_agent.pair.outward import Leg, noise_like, on_sphere, outward
from double_agent.solution import ANY, DDN_RADIUS, Answer, Problem, Start, best_of, land, stack_deltas, wrong_logits

NOISE_RADIUS = 1.2  # times the norm so far
SMOOTH_LATENESS = 1.8  # times a leg's steps on smooth ground. A row that took longer is on rough ground
SLACK = 0.02  # of a landing


class Race(NamedTuple):
    legs: tuple[Leg, ...]
    rivals: int = 0  # starts in noise, each for one of the likeliest wrong classes
    resume: float = 0  # with no rivals, the one start is this share of the answer so far


def line_up(problem: Problem, race: Race, answers: Sequence[Answer], generator: torch.Generator) -> list[Start]:
    zero = torch.zeros_like(problem.low)
    norms = zero.new_tensor([answer.norm for answer in answers]).nan_to_num(posinf=DDN_RADIUS)
    if not race.rivals:
        return [Start(race.resume * stack_deltas(problem, answers), torch.full_like(problem.labels, ANY), norms)]
    with torch.no_grad():
        logits = problem.run(problem.fool, zero).logits
    likeliest = wrong_logits(logits, problem.labels).argsort(dim=1, descending=True)[:, :-1]
    starts = []
    for number in range(race.rivals):
        delta = on_sphere(problem, noise_like(zero, generator), NOISE_RADIUS * norms)
        starts.append(Start(delta, likeliest[:, number % likeliest.shape[1]], norms))
    return starts


def touch_down(problem: Problem, delta: Tensor) -> list[Answer]:
    """A climb's end that the judges pass stays as it is: on rough ground, a landing's steps would only lose it."""
    answers = land(problem, delta, SLACK, tries=1)
    if rows := [row for row, answer in enumerate(answers) if answer.norm == math.inf]:
        failed = problem.ids.new_tensor(rows)
        for row, answer in zip(rows, land(problem[failed], delta[failed], SLACK), strict=True):
            answers[row] = answer
    return answers


def run_race(problem: Problem, race: Race, answers: Sequence[Answer]) -> tuple[list[Answer], list[bool]]:
    """For each row, the better of its answer so far and the race's winner, and whether its ground is smooth."""
    problem = replace(problem, guarded=problem.guarded.new_tensor([answer.guarded for answer in answers]))
    generator = torch.Generator().manual_seed(0)
    starts = line_up(problem, race, answers, generator)
    for leg in race.legs:
        climbs = [outward(problem, start, leg, generator) for start in starts]
        starts = best_of([climb.end for climb in climbs], leg.survivors)
    landed = touch_down(problem, starts[0].delta)
    results = [old.or_better(new)._replace(guarded=new.guarded) for old, new in zip(answers, landed, strict=True)]
    return results, (climbs[0].steps <= SMOOTH_LATENESS * leg.smooth_steps).tolist()
