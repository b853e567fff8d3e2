"""The rounds of the search on any two models.

A round may climb outwards, which suits any ground, and then walk along the boundary, which suits smooth ground.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from double_agent.pair.outward import Leg, on_sphere, outward
from double_agent.solution import (
    ANY,
    DDN_RADIUS,
    Answer,
    Heat,
    Plan,
    Problem,
    Start,
    best_of,
    indices,
    land,
    search_round,
    stack_deltas,
    wrong_logits,
)


class Race(NamedTuple):
    """Climbs from several starts. After each leg the best go on."""

    legs: tuple[Leg, ...]
    radii: tuple[float, ...] = ()  # of the starts that head for one rival each, over the norm so far
    resume: float = 0  # else the one start is this share of the answer so far


FAST = Plan("fast", slack=0.01, rivals=6, racers=1, heats=(Heat(3, 0.6),))
NORMAL = Plan("normal", slack=0.002, rivals=8, racers=3, heats=(Heat(2, 0.4), Heat(10, 0.5)), worth=10)
WIDE_HEATS = (Heat(3, 0.5), Heat(28, 0.6))
WIDE = Plan("wide", slack=0.001, rivals=32, racers=4, sinks=range(4), blocks=range(12), heats=WIDE_HEATS)
ROUNDS = (FAST, NORMAL, WIDE)
RACES = {
    NORMAL: Race((Leg(75, 12, overtime=20),)),
    WIDE: Race((Leg(12, 6, survivors=3), Leg(32, 10), Leg(110, 20, overtime=20)), radii=(1,) * 9),
}

# A target or a confidence lies far off, where the boundary at the photo says little. So those rounds only climb.
REACH, AIM, HONE = Plan("reach", slack=0.02), Plan("aim", slack=0.002, worth=10), Plan("hone", slack=0.001)
GOAL_ROUNDS = (REACH, AIM, HONE)
RACES |= {
    REACH: Race((Leg(16, 8, overtime=40),)),
    AIM: Race((Leg(70, 25, overtime=20),), resume=0.7),
    HONE: Race((Leg(280, 80, overtime=20),)),
}
SMOOTH_SHARE = 0.45  # of its last leg's steps. A row that took no more is on smooth ground
CLIMB_SLACK = 0.02

# In whole levels each round ends with a walk on them. The first two leave the landing to that walk: hence their slack.
ROUGH = FAST._replace(slack=0.6, heats=(Heat(3, 0.6),))
SINK = Plan("sink", slack=2, sinks=range(1), blocks=range(7, 12), heats=(Heat(2, 0.4), Heat(5, 0.5)), worth=20)
LEVEL_ROUNDS = (ROUGH, SINK, *ROUNDS[1:])
LEVEL_STEPS = {ROUGH: 3, SINK: 16, REACH: 3, AIM: 16}
LATER_LEVEL_STEPS = 28


def rounds_for(plain: bool, levels: bool) -> Sequence[Plan]:
    """`plain` is for the goal of any wrong class."""
    if not plain:
        return GOAL_ROUNDS
    return LEVEL_ROUNDS if levels else ROUNDS


def line_up(problem: Problem, race: Race, answers: Sequence[Answer]) -> list[Start]:
    """One start for any wrong class, or one from noise towards each of the likeliest."""
    zero = torch.zeros_like(problem.low)
    norms = zero.new_tensor([answer.norm for answer in answers]).nan_to_num(posinf=DDN_RADIUS)
    if not race.radii:
        return [Start(race.resume * stack_deltas(problem, answers), torch.full_like(problem.labels, ANY), norms)]
    with torch.no_grad():
        logits = problem.run(problem.fool, zero).logits
    likeliest = wrong_logits(logits, problem.labels).argsort(dim=1, descending=True)[:, :-1]
    generator = torch.Generator().manual_seed(0)
    starts = []
    for number, share in enumerate(race.radii):
        noise = torch.randn(1, zero.shape[1], generator=generator).to(zero)  # the same for every row
        starts.append(Start(on_sphere(problem, noise, share * norms), likeliest[:, number % likeliest.shape[1]], norms))
    return starts


def run_race(problem: Problem, race: Race, answers: Sequence[Answer]) -> tuple[list[Answer], Tensor]:
    """The better of each answer and the race's winner, and the rows that a walk may improve."""
    problem = replace(problem, guarded=problem.guarded.new_tensor([answer.guarded for answer in answers]))
    starts = line_up(problem, race, answers)
    for leg in race.legs:
        climbs = [outward(problem, start, leg) for start in starts]
        starts = best_of([climb.end for climb in climbs], leg.survivors)
    landed = land(problem, starts[0].delta, CLIMB_SLACK)
    answers = [old.or_better(new)._replace(guarded=new.guarded) for old, new in zip(answers, landed, strict=True)]
    smooth = climbs[0].steps <= SMOOTH_SHARE * leg.steps
    guarded = smooth.new_tensor([answer.guarded for answer in answers])  # a climb zigzags between two boundaries
    return answers, indices(smooth | guarded)


def pair_round(problem: Problem, plan: Plan, answers: Sequence[Answer]) -> list[Answer]:
    if plan not in RACES:
        return search_round(problem, plan, answers)
    results, smooth = run_race(problem, RACES[plan], answers)
    if plan.heats and (rows := smooth.tolist()):
        for row, answer in zip(rows, search_round(problem[smooth], plan, [results[row] for row in rows]), strict=True):
            results[row] = answer
    return results
