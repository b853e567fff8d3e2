"""The contest's search, on any two classifiers."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from double_agent.inputs.borrow import borrowed, checked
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
    pose,
    schedule,
    search_round,
    stack_deltas,
)

SPARE = 0.001  # less than the contest's, as there is no other machine's arithmetic to allow for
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


class Disagreement(NamedTuple):
    perturbations: Tensor  # shaped like the images; zeros where the attack failed
    norms: Tensor  # L2, one for each image
    success: Tensor  # from a fresh forward pass on images + perturbations


def disagree(
    fool: Model,
    keep: Model | None,
    images: Tensor,
    labels: Tensor | Sequence[int],
    *,
    effort: str = "best",
    time_limit: float = math.inf,
    batch_size: int = 16,
) -> Disagreement:
    """The smallest perturbations, within [0, 1], that make `fool` wrong and leave or make `keep` right.

    Both models map a batch in [0, 1] to logits, on the images' device. With `keep=None` this is a plain
    minimum-norm attack. `effort` is "fast", "normal" or "best"; `time_limit` is in seconds.
    """
    if effort not in EFFORTS or not time_limit > 0 or batch_size < 1:
        raise ValueError("effort must be fast, normal or best, and time_limit and batch_size must be above 0")
    clock = Clock(time.monotonic() + time_limit)
    with borrowed(images.device, *([fool] if keep is None else [fool, keep])) as models:
        images, labels = checked(images, labels, models)
        agents = [as_agent(model, SPARE if images.is_cpu else GPU_SPARE) for model in models]
        nobody = agents[0]._replace(judges=())  # with no judge to object, it is never guarded
        problem = pose(agents[0], nobody if keep is None else agents[1], Pixels(images), labels, clock)
        best = improve(problem, effort, batch_size)
        with torch.no_grad():
            parts = zip((images + best.view_as(images)).split(batch_size), labels.split(batch_size), strict=True)
            success = torch.cat([holds(models, *part) for part in parts])
        best *= success[:, None]
        return Disagreement(best.view_as(images), best.norm(dim=1), success)


def holds(models: Sequence[Model], images: Tensor, labels: Tensor) -> Tensor:
    fooled, *kept = (model(images.clone()) for model in models)
    success = (fooled.argmax(1) != labels) & ~fooled.isnan().any(1)
    return success & (kept[0].argmax(1) == labels) if kept else success


def as_agent(model: Model, spare: float) -> Agent:
    def run(inputs: Tensor) -> Output:
        return Output(model(inputs.clone()), features=inputs)

    return Agent(run, run, [Judge(model, spare)])


def improve(problem: Problem, effort: str, batch_size: int) -> Tensor:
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
                        progress[row] = progress[row].after(plan, answer.norm)
    return stack_deltas(answers, like=problem.low)
