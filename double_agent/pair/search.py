"""The contest's search, on any two classifiers."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from double_agent.inputs.borrow import borrowed
from double_agent.inputs.classifier import Classifier, check_failures
from double_agent.inputs.tensors import checked_images, checked_labels, checked_targets, to_levels
from double_agent.pair.agents import Forms, Pursuit, pursue
from double_agent.pair.goal import Goal, check_confidence
from double_agent.pair.levels import level_round
from double_agent.pair.rounds import pair_round, rounds_for
from double_agent.solution import (
    EFFORTS,
    Clock,
    Crew,
    Engine,
    Jobs,
    Model,
    OutOfTime,
    Plan,
    Status,
    Task,
    run_rounds,
    stack_deltas,
)


class Caller(Crew):
    """The caller's own thread, where their models are set up, and where an error of theirs reaches them."""

    def __init__(self, device: torch.device, clock: Clock, batch_size: int) -> None:
        super().__init__(device, clock, lambda _: batch_size)
        self.workers = 1

    def run(self, jobs: Jobs, meanwhile: Callable[[], None] = lambda: None) -> list[tuple[Any, str]]:
        with suppress(OutOfTime):
            for job, batch in jobs:
                job(self.engines[0], batch)
                meanwhile()
        return []


class Pixels(NamedTuple):
    """The search's view of images that go to the models as they are."""

    images: Tensor

    def flatten(self, delta: Tensor, photo: int) -> Tensor:
        return delta

    def unflatten(self, delta: Tensor, photo: int) -> Tensor:
        return delta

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
    target: Any = None,
    confidence: float | None = None,
    effort: str | None = None,
    levels: int | None = None,
    time_limit: float = math.inf,
    batch_size: int = 16,
    progress: bool = False,
) -> Disagreement:
    """The smallest perturbations, within [0, 1], that make `fool` wrong and leave or make `keep` right.

    Both models map a batch in [0, 1] to logits, on the images' device. With `keep=None` this is a plain
    minimum-norm attack. `target` is the class that `fool` must give: one for all images, or one for each.
    `confidence` is the least probability of that class, or else of some wrong one. With `levels=256`,
    images + perturbations are 8-bit images. `effort` is "fast", "normal" or "best"; the default is "best",
    or "normal" with `levels`. `time_limit` is in seconds.
    """
    check_confidence(confidence)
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
        models = [Classifier(model, images, labels) for model in borrowed_models]
        goal = Goal(labels, None if target is None else checked_targets(target, labels, models[0].classes), confidence)
        origins = to_levels(images, levels) if levels else images
        problem = pursue([Forms(model, model.slope) for model in models], Pixels(origins), goal, clock)
        tasks = search(problem, effort, levels, batch_size, Status(quiet=not progress))
        best = stack_deltas(problem, [task.answer for task in tasks])
        if levels:
            best = step_to(to_levels(origins + best.view_as(images), levels), images).flatten(1)
        found = images + best.view_as(images)
        parts = (slice(first, first + batch_size) for first in range(0, len(images), batch_size))
        success = torch.cat([holds(models, found[rows], goal.of(rows)) for rows in parts])
        best *= success[:, None]
        result = Disagreement(best.view_as(images), best.norm(dim=1).masked_fill(~success, math.inf), success)
        result.timed_out = ~success & success.new_tensor([task.next_plan() is not None for task in tasks])
        for failures in images[~success & ~result.timed_out].split(batch_size):
            check_failures(models[0], failures)
        return result


def step_to(ends: Tensor, images: Tensor) -> Tensor:
    """Rounded so that images + step is never below its end, since `to_pil_image` and `byte` round down."""
    step = ends - images
    return torch.where(images + step < ends, step.nextafter(step + 1), step)


@torch.no_grad()
def holds(models: Sequence[Model], images: Tensor, goal: Goal) -> Tensor:
    fooled, *kept = (model(images) for model in models)
    return goal.met(fooled) & (kept[0].argmax(1) == goal.labels) if kept else goal.met(fooled)


def search(problem: Pursuit, effort: str, levels: int | None, batch_size: int, status: Status) -> list[Task]:
    """A task for each row, after its rounds."""
    plans = rounds_for(problem.goal.plain, bool(levels))[: EFFORTS[effort]]
    tasks = [Task(row, plans) for row in range(len(problem.ids))]

    def play(plan: Plan, _: Engine, batch: Sequence[Task]) -> None:
        part = problem[problem.ids.new_tensor([task.photo for task in batch])]
        answers = [task.answer for task in batch]
        if levels:
            found = level_round(part, plan, answers, problem.low.new_full((len(tasks), 1), 1 / (levels - 1)), part.view)
        else:
            found = pair_round(part, plan, answers)
        for task, answer in zip(batch, found, strict=True):
            task.record(plan, answer, problem.clock)

    def describe() -> str:
        return f"{sum(task.answer.norm < math.inf for task in tasks)} of {len(tasks)} answers{problem.clock.note()}"

    run_rounds(tasks, play, Caller(problem.low.device, problem.clock, batch_size), lambda: status.update(describe))
    status.clear()
    return tasks
