"""The rounds of the search on any two models."""

from collections.abc import Sequence
from dataclasses import replace

from double_agent.pair.orbit import best_orbit
from double_agent.solution import DDN_RADIUS, Answer, Heat, Plan, Problem, search_round

FAST = Plan("fast", slack=0.01, rivals=8, racers=1, heats=(Heat(4, 0.6),))
NORMAL = Plan("normal", slack=0.002, rivals=10, racers=4, heats=(Heat(3, 0.5), Heat(14, 0.6)), worth=10)
WIDE_HEATS = (Heat(3, 0.5), Heat(28, 0.6))
WIDE = Plan("wide", slack=0.001, rivals=32, racers=4, sinks=range(4), blocks=range(12), heats=WIDE_HEATS)
ORBITS = Plan("orbits", slack=0.001, worth=0.5)
ROUNDS = (FAST, NORMAL, WIDE, ORBITS)

# In whole levels each round ends with a walk on them. The first two leave the landing to that walk: hence their slack.
ROUGH = FAST._replace(slack=0.6, heats=(Heat(3, 0.6),))
SINK = Plan("sink", slack=2, sinks=range(1), blocks=range(7, 12), heats=(Heat(2, 0.4), Heat(5, 0.5)), worth=20)
LEVEL_ROUNDS = (ROUGH, SINK, *ROUNDS[1:])
LEVEL_STEPS = {ROUGH: 3, SINK: 16}
LATER_LEVEL_STEPS = 28


def pair_round(problem: Problem, plan: Plan, answers: Sequence[Answer]) -> list[Answer]:
    if plan != ORBITS:
        return search_round(problem, plan, answers)
    radius = problem.low.new_tensor([answer.norm for answer in answers]).nan_to_num(posinf=DDN_RADIUS)
    guarded = problem.guarded.new_tensor([answer.guarded for answer in answers])
    return search_round(problem, plan, answers, [best_orbit(replace(problem, guarded=guarded), radius)])
