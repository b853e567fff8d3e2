"""The search's stages and the schedule, on models that need no weights."""

import math
from functools import reduce

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from double_agent import solution
from double_agent.pair.search import Pixels
from double_agent.solution import Agent, Answer, Clock, Heat, Judge, Output, Plan, Planes, Task

WALK = (Heat(3, 0.3), Heat(12, 0.3))


def problem_of(run, images, judges=None):
    agent = Agent(run, run, judges or [Judge(lambda x: run(x).logits, 0.001)])
    labels = torch.zeros(len(images), dtype=torch.long)
    return solution.pose(agent, agent._replace(judges=()), Pixels(images), labels, Clock())


def with_a_sink(images):
    """A slope leads to class 1 at a norm of 0.5. Token 3 is a cliff that leads there at about 0.2."""
    change = (images - 0.5).flatten(1)
    attention = torch.sigmoid(change * torch.tensor([1, 1, 1, 100]) - 20)
    rival = 2 * change[:, 0] + 3 * attention[:, 3]
    return Output(torch.stack([torch.ones_like(rival), rival], 1), images, attention[:, None])


def test_the_probe_finds_a_sink_that_the_ranking_cannot_see():
    problem = problem_of(with_a_sink, torch.full((1, 1, 2, 2), 0.5))
    problem.high.fill_(1)
    (ranked,) = solution.search_round(problem, Plan("rank", 0.01, 1, 1, heats=WALK), [Answer()])
    assert ranked.norm == pytest.approx(0.5, rel=0.01)
    plan = Plan("probe", 0.01, sinks=range(1), blocks=range(1), heats=WALK)
    (probed,) = solution.search_round(problem, plan, [Answer(norm=0.21)])
    assert probed.norm < 0.2 and probed.delta[3] > 0.18


def test_rivals_race_nearest_first_and_once_each():
    slopes, gaps = torch.tensor([0, 1, 10, 4.0]), torch.tensor([0, 0.3, 1, 0.8])

    def run(images):
        return Output((images.flatten(1) - 0.5) * slopes - gaps, images)

    problem, answers = problem_of(run, torch.full((1, 1, 2, 2), 0.5)), [Answer()]
    for _ in range(3):
        answers = solution.search_round(problem, Plan("rank", 0.01, 3, 1, heats=WALK), answers)
    assert answers[0].raced == (2, 3, 1) and answers[0].norm == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("start", [0.05, 0.11, 0.2])
def test_an_answer_lands_just_past_the_strictest_judge(start):
    def run(images, shift=0.0):
        rival = 10 * (images.flatten(1)[:, 0] - 0.5)
        return Output(torch.stack([torch.ones_like(rival) + shift, rival], 1), images)

    judges = [Judge(lambda x: run(x).logits, 0.3), Judge(lambda x: run(x, 0.1).logits, 0.02)]
    problem = problem_of(run, torch.full((1, 1, 1, 2), 0.5), judges)
    (answer,) = solution.land(problem, torch.tensor([[start, 0]]), slack=0.002)
    assert 0.112 <= answer.norm < (0.113 if start < 0.112 else start * 0.85)


@given(st.integers(0, 10**6), st.integers(1, 2))
def test_a_projection_is_the_nearest_point_behind_the_planes(seed, count):
    torch.manual_seed(seed)
    problem = problem_of(with_a_sink, torch.full((3, 1, 10, 10), 0.5))
    origin, target = 0.01 * torch.randn(2, 3, 100)
    planes = Planes(origin, torch.randn(3, count), torch.randn(3, count, 100))
    point = solution.project(problem, target, planes, aim=0.1)
    margins = planes.margins + (planes.normals * (point - origin)[:, None]).sum(2)
    weights = torch.linalg.lstsq(planes.normals.mT, (point - target)[..., None]).solution[..., 0]
    assert (margins > 0.099).all() and (weights > -1e-5).all() and (weights * (margins - 0.1)).abs().max() < 1e-4


def test_the_rounds_answer_all_then_rescue_then_improve_the_costliest_and_end():
    plans = solution.ROUNDS["b"]
    tasks = [Task(name, plans, (1, 1, values)) for name, values in (("large", 100), ("small", 1), ("lost", 1))]
    waves = []
    while wave := solution.next_wave(tasks, least=1):
        waves.append([(plan.name, task.photo) for task, plan in wave.items()])
        for task, plan in wave.items():
            lost = task.photo == "lost" and plan != solution.RESCUE
            task.record(plan, task.answer.or_better(Answer(norm=math.inf if lost else 1 / len(task.photo))), Clock())
    first = [("fast", "large"), ("fast", "small"), ("fast", "lost")]
    assert waves[:3] == [first, [("rescue", "lost")], [("normal", "lost")]]
    assert len(tasks[1].answer.done) == 1 + solution.PATIENCE


def test_a_round_that_the_clock_cut_short_keeps_its_gain_and_is_run_again():
    task = Task(0, solution.ROUNDS["b"])
    plan = task.next_plan()
    task.record(plan, Answer(norm=1, raced=(7,)), Clock(interrupted=True))
    assert task.answer == Answer(norm=1) and task.next_plan() == plan


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 1, math.inf]), st.booleans()), min_size=1, max_size=5))
def test_an_answer_gives_way_only_to_a_smaller_one_or_one_that_holds_in_tf32(offers):
    best = reduce(Answer.or_better, [Answer(norm=norm, fragile=fragile) for norm, fragile in offers], Answer())
    sturdy = [norm for norm, fragile in offers if not fragile and norm < math.inf]
    assert best.norm == min(sturdy or [norm for norm, _ in offers])


@given(st.lists(st.floats(0, 2e-4), min_size=1, max_size=6))
def test_no_other_choice_of_answers_scores_more_than_the_best_prefix(costs):
    subsets = ([cost for i, cost in enumerate(costs) if bits >> i & 1] for bits in range(2 ** len(costs)))
    best = max(solution.contest_score(len(subset), 3, sum(subset) / 3) for subset in subsets)
    assert solution.best_prefix(sorted(costs), 3)[1] == pytest.approx(best)
