"""A user's classifiers and goal, as the search's problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from torch import Tensor

from double_agent.inputs.attention import with_attention
from double_agent.pair.goal import Goal
from double_agent.solution import Agent, Clock, Judge, Model, Problem, View, pose

SLOPE = 10  # logits are scaled until a unit of norm moves them this far, so that their own scale does not matter
SPARE = 0.001  # in those logits. Less than the contest's, as there is no other machine's arithmetic to allow for
GPU_SPARE = 0.02  # TF32 scatters with the batch's size


class Forms(NamedTuple):
    """What there is of one classifier."""

    exact: Model
    slope: float  # how far a unit of norm moves its logits
    quick: Model | None = None  # in low precision
    head: Tensor | None = None

    def agent(self, goal: Goal) -> Agent:
        def margins(form: Model) -> Model:
            return lambda inputs: goal.margins(form(inputs)) * (SLOPE / self.slope)

        exact = partial(with_attention, margins(self.exact))
        quick = partial(with_attention, margins(self.quick)) if self.quick else exact
        judge = Judge(margins(self.exact), SPARE if goal.labels.is_cpu else GPU_SPARE)
        return Agent(quick, exact, [judge], self.head)


@dataclass(frozen=True, kw_only=True)
class Pursuit(Problem):
    """A problem with a goal. That differs from row to row, so a part of the problem gets a fooled agent of its own."""

    forms: Forms
    goal: Goal

    def __getitem__(self, rows: Tensor) -> Self:
        goal = self.goal.of(rows)
        return replace(super().__getitem__(rows), fool=self.forms.agent(goal), goal=goal)


def pursue(models: Sequence[Forms], view: View, goal: Goal, clock: Clock) -> Pursuit:
    """The first model is fooled. If there is no second to keep, an agent with no judges stands in: it never objects."""
    fool = models[0].agent(goal)
    keep = models[1].agent(Goal(goal.labels)) if len(models) > 1 else fool._replace(judges=())
    return Pursuit(**vars(pose(fool, keep, view, goal.labels, clock)), forms=models[0], goal=goal)
