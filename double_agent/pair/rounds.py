"""The rounds of the search on any two models.

A round's first race shows each row's ground. Smooth ground then gets the plan's walk, and rough ground further races.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from double_agent.pair.outward import Leg
from double_agent.pair.race import Race, run_race
from double_agent.solution import RESCUE, Answer, Heat, OutOfTime, Plan, Problem, search_round

type Improve = Callable[[Problem, list[Answer]], list[Answer]]

FAST = Plan("fast", slack=0.03, rivals=6, racers=1, heats=(Heat(3, 0.6),))
NORMAL = Plan("normal", slack=0.002, rivals=8, racers=3, heats=(Heat(2, 0.4), Heat(10, 0.5)), worth=10)
WIDE_HEATS = (Heat(3, 0.5), Heat(24, 0.6))
WIDE = Plan("wide", slack=0.001, rivals=24, racers=4, sinks=range(4), blocks=range(12), heats=WIDE_HEATS)
ROUNDS = (FAST, NORMAL, WIDE)

# A target or a confidence lies far off, where the boundary at the photo says little. So those rounds never walk.
REACH = Plan("reach", slack=0)
AIM = Plan("aim", slack=0, worth=10)
HONE = Plan("hone", slack=0)
GOAL_ROUNDS = (REACH, AIM, HONE)

# In whole levels each round ends with a walk on them. The first two leave the landing to that walk: hence their slack.
ROUGH = FAST._replace(slack=0.6)
SINK = Plan("sink", slack=2, sinks=range(1), blocks=range(7, 12), heats=(Heat(2, 0.4), Heat(5, 0.5)), worth=20)
LEVEL_ROUNDS = (ROUGH, SINK, *ROUNDS[1:])
LEVEL_STEPS = {ROUGH: 3, SINK: 16, REACH: 3, AIM: 16}
LATER_LEVEL_STEPS = 28

BACK_INSIDE = 0.7  # of the answer so far. A climb from there often finds a nearer cliff
NOISY_LEGS = (Leg(12, 6, noise=0.7, survivors=3), Leg(28, 10, noise=0.7), Leg(60, 16, noise=0.7, overtime=20))


def afresh(steps: int, smooth_steps: int, overtime: int = 20) -> Race:
    return Race((Leg(steps, smooth_steps, overtime=overtime),))


def again(steps: int, smooth_steps: int) -> Race:
    return Race((Leg(steps, smooth_steps, overtime=5),), resume=BACK_INSIDE)


RACES = {
    RESCUE: (afresh(16, 8, overtime=84),),
    NORMAL: (afresh(48, 12), again(26, 12)),
    WIDE: (Race(NOISY_LEGS, rivals=9), afresh(80, 25), again(70, 25)),
    REACH: (afresh(16, 8, overtime=40),),
    AIM: (again(76, 40),),
    HONE: (afresh(120, 50), again(90, 40), again(80, 40)),
}


def rounds_for(plain: bool, levels: bool) -> Sequence[Plan]:
    """`plain` is for the goal of any wrong class."""
    if not plain:
        return GOAL_ROUNDS
    return LEVEL_ROUNDS if levels else ROUNDS


def on_rows(problem: Problem, answers: list[Answer], rows: list[int], improve: Improve) -> list[Answer]:
    """The answers, after `improve` has had these rows."""
    better = {}
    with suppress(OutOfTime):  # what the round has found so far is kept
        if rows:
            found = improve(problem[problem.ids.new_tensor(rows)], [answers[row] for row in rows])
            better = dict(zip(rows, found, strict=True))
    return [better.get(row, answer) for row, answer in enumerate(answers)]


def pair_round(problem: Problem, plan: Plan, answers: Sequence[Answer]) -> list[Answer]:
    if plan not in RACES:
        return search_round(problem, plan, answers)
    first, *further = RACES[plan]

    def climb_on(part: Problem, so_far: list[Answer]) -> list[Answer]:
        for race in further:
            so_far, _ = run_race(part, race, so_far)
        return so_far

    results, smooth = run_race(problem, first, answers)
    if not plan.heats:
        return climb_on(problem, results)
    rough = [row for row, easy in enumerate(smooth) if not easy]
    results = on_rows(problem, results, rough, climb_on)
    walkers = [row for row, easy in enumerate(smooth) if easy or results[row].guarded]  # a climb zigzags on two planes
    return on_rows(problem, results, walkers, lambda part, so_far: search_round(part, plan, so_far))
