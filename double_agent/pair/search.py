"""The contest's search, on any two classifiers."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from double_agent.inputs.borrow import borrowed
from double_agent.inputs.classifier import Classifier
from double_agent.inputs.tensors import checked_images, checked_labels
from double_agent.solution import (
    EFFORTS,
    Agent,
    Answer,
    Clock,
    Heat,
    Judge,
    Model,
    OutOfTime,
    Output,
    Plan,
    Problem,
    Progress,
    Status,
    pose,
    schedule,
    search_round,
    stack_deltas,
)

SLOPE = 10  # logits are scaled until a unit of norm moves them this far, so that their own scale does not matter
SPARE = 0.001  # in those logits. Less than the contest's, as there is no other machine's arithmetic to allow for
GPU_SPARE = 0.02  # TF32 scatters with the batch's size
WIDE = Plan("wide", slack=0.001, rivals=32, racers=4)
ROUNDS = (
    Plan("fast", slack=0.01, rivals=8, racers=1, heats=(Heat(4, 0.6),)),
    Plan("normal", slack=0.002, rivals=10, racers=4, heats=(Heat(3, 0.5), Heat(14, 0.6)), worth=10),
    *(WIDE._replace(name=f"wide {n}", heats=(Heat(3, 0.5), Heat(28, 0.6 / n)), worth=1 / n) for n in (1, 2, 3, 4)),
)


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
    effort: str = "best",
    time_limit: float = math.inf,
    batch_size: int = 16,
    progress: bool = False,
) -> Disagreement:
    """The smallest perturbations, within [0, 1], that make `fool` wrong and leave or make `keep` right.

    Both models map a batch in [0, 1] to logits, on the images' device. With `keep=None` this is a plain
    minimum-norm attack. `effort` is "fast", "normal" or "best"; `time_limit` is in seconds.
    """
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
        problem = pose(agents[0], nobody if keep is None else agents[1], Pixels(images), labels, clock)
        best, unfinished = improve(problem, effort, batch_size, Status(quiet=not progress))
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

    def run(inputs: Tensor) -> Output:
        return Output(scaled(inputs), features=inputs)

    return Agent(run, run, [Judge(scaled, spare)])


def improve(problem: Problem, effort: str, batch_size: int, status: Status) -> tuple[Tensor, list[bool]]:
    """The best perturbations, and for each whether the clock stopped its search."""
    answers = [Answer()] * len(problem.ids)
    progress = dict.fromkeys(range(len(answers)), Progress(ROUNDS[: EFFORTS[effort]]))
    with suppress(OutOfTime):
        for wave in schedule(progress, batch_size, problem.clock):
            for plan, due in wave.items():
                for start in range(0, len(due), batch_size):
                    rows = due[start : start + batch_size]
                    found = search_round(problem[problem.ids[rows]], plan, [answers[row] for row in rows])
                    for row, answer in zip(rows, found, strict=True):
                        answers[row] = answer
                    problem.clock.spend(0)  # a round that the clock cut short does not count as done
                    for row in rows:
                        progress[row] = progress[row].after(plan, answers[row].norm)
                    answered = sum(answer.norm < math.inf for answer in answers)
                    status.update(f"{answered} of {len(answers)} answers, round: {plan.name}")
    status.update("")
    return stack_deltas(answers, like=problem.low), [state.next_plan() is not None for state in progress.values()]
