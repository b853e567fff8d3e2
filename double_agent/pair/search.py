"""The contest's search, on any two classifiers."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from double_agent.inputs.attention import with_attention
from double_agent.inputs.borrow import borrowed
from double_agent.inputs.classifier import Classifier
from double_agent.inputs.tensors import checked_images, checked_labels, to_levels
from double_agent.pair.levels import level_round
from double_agent.pair.rounds import GPU_SPARE, LEVEL_ROUNDS, ROUNDS, SPARE, pair_round
from double_agent.solution import (
    EFFORTS,
    Agent,
    Answer,
    Clock,
    Judge,
    Model,
    OutOfTime,
    Plan,
    Problem,
    Progress,
    Status,
    pose,
    schedule,
    stack_deltas,
)

SLOPE = 10  # logits are scaled until a unit of norm moves them this far, so that their own scale does not matter
Round = Callable[[Problem, Plan, Sequence[Answer]], list[Answer]]


class Pixels(NamedTuple):
    """The search's view of images that go to the models as they are."""

    images: Tensor

    def box(self) -> tuple[Tensor, Tensor]:
        return -self.images.flatten(1), 1 - self.images.flatten(1)

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        return self.images[ids] + delta.view(-1, *self.images.shape[1:])

    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        return self.true_view(delta, ids)


class Found(NamedTuple):
    perturbations: Tensor  # shaped like the images; zeros where the attack failed
    norms: Tensor  # L2, one for each image; infinite where the attack failed
    success: Tensor  # from a fresh forward pass on images + perturbations


class Disagreement(Found):
    """It unpacks into three."""

    timed_out: Tensor  # the failures on which the search still had something to try


def disagree(
    fool: Model,
    keep: Model | None,
    images: Any,
    labels: Any,
    *,
    effort: str | None = None,
    levels: int | None = None,
    time_limit: float = math.inf,
    batch_size: int = 16,
    progress: bool = False,
) -> Disagreement:
    """The smallest perturbations, within [0, 1], that make `fool` wrong and leave or make `keep` right.

    Both models map a batch in [0, 1] to logits, on the images' device. With `keep=None` this is a plain
    minimum-norm attack. With `levels=256`, images + perturbations are 8-bit images. `effort` is "fast", "normal"
    or "best"; the default is "best", or "normal" with `levels`. `time_limit` is in seconds.
    """
    if levels is not None and not (isinstance(levels, Integral) and levels > 1):
        raise ValueError("levels must be a whole number from 2, such as 256")
    if effort is None:
        effort = "normal" if levels else "best"
    if effort not in list(EFFORTS):
        raise ValueError("effort must be fast, normal or best")
    if not (isinstance(time_limit, Real) and time_limit > 0 and isinstance(batch_size, Integral) and batch_size > 0):
        raise ValueError("time_limit must be a number above 0, and batch_size a whole number above 0")
    clock = Clock(time.monotonic() + time_limit)
    images = checked_images(images, fool)
    labels = checked_labels(labels, images)
    with borrowed(images.device, *([fool] if keep is None else [fool, keep])) as borrowed_models:
        models = [Classifier(model, images) for model in borrowed_models]
        for model in models:
            model.check_labels(labels)
        agents = [as_agent(model, SPARE if images.is_cpu else GPU_SPARE) for model in models]
        nobody = agents[0]._replace(judges=())  # with no judge to object, it is never guarded
        origins = to_levels(images, levels) if levels else images
        problem = pose(agents[0], nobody if keep is None else agents[1], Pixels(origins), labels, clock)
        run_round: Round = partial(level_round, levels=levels, as_saved=problem.view) if levels else pair_round
        plans = (LEVEL_ROUNDS if levels else ROUNDS)[: EFFORTS[effort]]
        best, unfinished = improve(problem, plans, run_round, batch_size, Status(quiet=not progress))
        if levels:
            best = (to_levels(origins + best.view_as(images), levels) - images).flatten(1)
        with torch.no_grad():
            parts = zip((images + best.view_as(images)).split(batch_size), labels.split(batch_size), strict=True)
            success = torch.cat([holds(models, *part) for part in parts])
        best *= success[:, None]
        result = Disagreement(best.view_as(images), best.norm(dim=1).masked_fill(~success, math.inf), success)
        result.timed_out = ~success & success.new_tensor(unfinished)
        return result


def holds(models: Sequence[Model], images: Tensor, labels: Tensor) -> Tensor:
    fooled, *kept = (model(images) for model in models)
    success = (fooled.argmax(1) != labels) & ~fooled.isnan().any(1)
    return success & (kept[0].argmax(1) == labels) if kept else success


def as_agent(model: Classifier, spare: float) -> Agent:
    def scaled(inputs: Tensor) -> Tensor:
        return model(inputs) * (SLOPE / model.slope)

    run = partial(with_attention, scaled)
    return Agent(run, run, [Judge(scaled, spare)])


def improve(
    problem: Problem, plans: Sequence[Plan], run_round: Round, batch_size: int, status: Status
) -> tuple[Tensor, list[bool]]:
    """The best perturbations, and for each whether the clock stopped its search."""
    answers = [Answer()] * len(problem.ids)
    progress = dict.fromkeys(range(len(answers)), Progress(plans))
    with suppress(OutOfTime):
        for wave in schedule(progress, batch_size, problem.clock):
            for plan, due in wave.items():
                for start in range(0, len(due), batch_size):
                    rows = due[start : start + batch_size]
                    found = run_round(problem[problem.ids[rows]], plan, [answers[row] for row in rows])
                    for row, answer in zip(rows, found, strict=True):
                        answers[row] = answer
                    problem.clock.spend(0)  # a round that the clock cut short does not count as done
                    for row in rows:
                        progress[row] = progress[row].after(plan, answers[row].norm)
                    answered = sum(answer.norm < math.inf for answer in answers)
                    status.update(f"{answered} of {len(answers)} answers, round: {plan.name}")
    status.update("")
    return stack_deltas(answers, like=problem.low), [state.next_plan() is not None for state in progress.values()]
