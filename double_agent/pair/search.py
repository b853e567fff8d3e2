"""The contest's search, on any two classifiers."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from double_agent.inputs.borrow import borrowed, checked
from double_agent.solution import EFFORTS, Agent, Clock, Model, OutOfTime, Problem, Record, ddn, lead, search_round

SPARE = 0.001  # less than the contest's, as there is no other machine's arithmetic to allow for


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
        pixels, ids = images.flatten(1), torch.arange(len(images), device=images.device)

        def view(delta: Tensor, ids: Tensor, exact: bool = True) -> Tensor:
            return (pixels[ids] + delta).unflatten(1, images.shape[1:])

        fooled, *kept = (Agent(model, model, model) for model in models)
        problem = Problem(fooled, kept[0] if kept else None, view, view, ids, labels, -pixels, 1 - pixels, clock, SPARE)
        best, records = torch.zeros_like(pixels), [Record() for _ in pixels]
        with suppress(OutOfTime):
            improve(problem, records, best, effort, batch_size)
        with torch.no_grad():
            success = torch.cat([holds(models, view(best[rows], rows), labels[rows]) for rows in ids.split(batch_size)])
        best *= success[:, None]
        return Disagreement(best.view_as(images), best.norm(dim=1), success)


def holds(models: Sequence[Model], images: Tensor, labels: Tensor) -> Tensor:
    fooled, *kept = (model(images.clone()) for model in models)
    success = (fooled.argmax(1) != labels) & ~fooled.isnan().any(1)
    return success & (kept[0].argmax(1) == labels) if kept else success


def improve(problem: Problem, records: list[Record], best: Tensor, effort: str, batch_size: int) -> None:
    """Round by round, so that every image has an answer before any is made smaller."""
    while plan := next(filter(None, (record.next_plan(effort) for record in records)), None):
        due = [i for i, record in enumerate(records) if record.next_plan(effort) is plan]
        for rows in problem.ids[due].split(batch_size):
            deltas = best[rows]
            search_round(problem[rows], plan, [records[i] for i in rows.tolist()], deltas, batch_size)
            best[rows] = deltas
        lost = [i for i in due if not records[i].grade and not records[i].rescued]
        for rows in problem.ids[lost].split(batch_size) if lost else ():
            deltas, grades = rescue(problem[rows])
            for i, delta, grade in zip(rows.tolist(), deltas, grades.tolist(), strict=True):
                records[i].rescued = True
                if records[i].offer(grade, float(delta.norm())):
                    best[i] = delta


def rescue(problem: Problem) -> tuple[Tensor, Tensor]:
    """DDN, for the rows where the search did not land."""
    pixels = -problem.low

    def leads(images: Tensor) -> tuple[Tensor, Tensor]:
        fooled = lead(problem.logits(problem.fool, images - pixels), problem.labels)
        if problem.keep is None:
            return fooled, torch.full_like(fooled, math.inf)
        return fooled, lead(problem.logits(problem.keep, images - pixels), problem.labels)

    deltas = torch.zeros_like(pixels)
    for deltas in ddn(leads, pixels, margin=2 * SPARE, overtime=True):  # noqa: B007
        pass
    return deltas, problem.grade(deltas)
