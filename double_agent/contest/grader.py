"""The official score, from the unmodified models and torchvision's own pipeline."""

import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from double_agent.contest.submission import Submission
from double_agent.inputs.classes import class_name
from double_agent.solution import (
    CPU,
    KINDS,
    InputError,
    Photo,
    contest_score,
    first_line,
    imitate_tf32,
    lead,
    load_models,
    member_name,
    pick_device,
    preprocess,
    read_pixels,
    read_split,
    say,
    score_text,
)

PLAIN = "fp32"
MODEL_NAMES = ("ResNet-18", "ViT-Tiny")
CONVOLUTIONS = 20  # in ResNet-18. ViT-Tiny has one
IMITATIONS = {f"tf32_{mode}": [mode] * CONVOLUTIONS for mode in ("rounded", "truncated")}


class Opinion(NamedTuple):
    """What one model makes of one image."""

    label: int  # the predicted class
    confidence: float
    lead: float  # of the true class, in logits


@dataclass(frozen=True)
class Verdict:
    """One tensor, in one arithmetic."""

    success: bool
    norm: float
    opinions: tuple[Opinion, ...]  # ResNet-18's and ViT-Tiny's
    reason: str | None  # why it is missing, invalid or failed

    def as_json(self) -> dict[str, Any]:
        resnet, vit = (opinion.label for opinion in self.opinions)
        return {"success": self.success, "norm": self.norm, "resnet": resnet, "vit": vit, "reason": self.reason}


@dataclass(frozen=True)
class Marked:
    """One photo's verdicts, by type."""

    photo: Photo
    verdicts: dict[str, Verdict]

    def cost(self, kind: str) -> float:
        _, height, width = self.photo.shape
        return self.verdicts[kind].norm / (3 * height * width)


@dataclass(frozen=True)
class Scorecard:
    rows: list[Marked]

    @property
    def successes(self) -> dict[str, int]:
        return {kind: sum(row.verdicts[kind].success for row in self.rows) for kind in KINDS}

    @property
    def mean_norm(self) -> float:
        return sum(row.cost(kind) for row in self.rows for kind in KINDS) / len(self.rows)

    @property
    def score(self) -> float:
        return contest_score(sum(self.successes.values()), len(self.rows), self.mean_norm)

    def as_json(self) -> dict[str, Any]:
        rows = [
            {"index": row.photo.idx, "label": row.photo.label} | {k: v.as_json() for k, v in row.verdicts.items()}
            for row in self.rows
        ]
        return {"score": self.score, "successes": self.successes, "mean_norm": self.mean_norm, "photos": rows}

    def __str__(self) -> str:
        lines = [
            f"{member_name(row.photo.idx, kind)}: {verdict.reason}"
            for row in self.rows
            for kind, verdict in row.verdicts.items()
            if verdict.reason
        ]
        return "\n".join([*lines, score_text(self.successes, len(self.rows), self.mean_norm)])


def mixes(number: int) -> dict[str, list[str]]:
    """By name, each convolution's arithmetic: the most harmful mix that we know, and this many seeded ones."""
    seeded = [random.Random(seed).choices(["fp32", "rounded", "truncated"], k=CONVOLUTIONS) for seed in range(number)]
    harmful = ["rounded"] + ["truncated"] * (CONVOLUTIONS - 1)
    return {"tf32_rounded_stem": harmful} | {f"tf32_mix_{seed}": modes for seed, modes in enumerate(seeded)}


class Grader:
    """Batches of one, with torch's default arithmetic: on CUDA that is real TF32, as in the official grader."""

    def __init__(self, models: str | Path | None = None, device: str | None = None, **imitations: list[str]) -> None:
        self.device = pick_device(device or (None if torch.cuda.is_available() else "cpu"))  # never MPS, unless named
        pair = load_models(models, CPU)
        self.on_cpu = {PLAIN: list(pair)}  # where a broken device cannot spoil them
        for name, modes in imitations.items():
            self.on_cpu[name] = [imitate_tf32(model, modes) for model in pair]

    @cached_property
    def models(self) -> dict[str, list[nn.Module]]:
        """By arithmetic, ResNet-18 and ViT-Tiny."""
        if self.device == CPU:
            return self.on_cpu
        return {name: [model.to(self.device) for model in pair] for name, pair in copy.deepcopy(self.on_cpu).items()}

    @torch.no_grad()
    def opinions(self, image: Tensor, label: int = 0) -> dict[str, tuple[Opinion, ...]]:
        """By arithmetic, ResNet-18's and ViT-Tiny's. If the device fails, the CPU takes over."""
        try:
            inputs = preprocess([image.to(self.device).clamp(0, 1)])
            logits = {name: [model(inputs).cpu() for model in pair] for name, pair in self.models.items()}
        except RuntimeError as error:
            if self.device == CPU:
                raise
            say(f"warning: going on with the CPU, since {self.device} failed: {first_line(error)}")
            self.device = CPU
            self.models = self.on_cpu
            return self.opinions(image, label)
        return {name: tuple(opinion(values, label) for values in pair) for name, pair in logits.items()}

    def predict(self, image: Tensor) -> dict[str, list[int]]:
        """By arithmetic, the two classes."""
        return {name: [opinion.label for opinion in pair] for name, pair in self.opinions(image).items()}

    def mark(self, photo: Photo, tensors: Iterable[tuple[Tensor, str | None]]) -> dict[str, Marked]:
        image = read_pixels(photo.path) / 255
        seen = {}
        for kind, (delta, fault) in zip(KINDS, tensors, strict=True):
            norm = min(float(delta.detach().norm(2)), torch.finfo(torch.float32).max)  # JSON has no infinity
            seen[kind] = norm, fault, self.opinions(image + delta.cpu(), photo.label)
        marks = {name: Marked(photo, {}) for name in self.models}
        for name, mark in marks.items():
            as_other = (explain(other, photo.label, seen[kind][2][name]) for kind, other in permutations(KINDS))
            swapped = not any(as_other)
            for kind, (norm, fault, opinions) in seen.items():
                failure = explain(kind, photo.label, opinions[name])
                reasons = [f"{fault}; counts as zeros"] if fault else []
                if failure:
                    reasons.append(f"failed: A and B are swapped: {failure}" if swapped else f"failed: {failure}")
                mark.verdicts[kind] = Verdict(not failure, norm, opinions[name], "; ".join(reasons) or None)
        return marks

    def score(self, photos: Sequence[Photo], path: str | Path) -> dict[str, Scorecard]:
        """A scorecard by arithmetic. Only one photo's tensors are in memory at a time."""
        with Submission(path) as submission:
            for photo in photos:
                for name in member_names(photo):
                    submission.refuse_bomb(name, photo.shape)
            marks = [self.mark(photo, read_pair(submission, photo)) for photo in photos]
        return {name: Scorecard([mark[name] for mark in marks]) for name in self.models}


def opinion(logits: Tensor, label: int) -> Opinion:
    return Opinion(int(logits.argmax()), float(logits.softmax(1).max()), float(lead(logits, torch.tensor([label]))))


def explain(kind: str, label: int, opinions: Sequence[Opinion]) -> str:
    """What keeps these opinions from being a success; empty if nothing does."""
    named = list(zip(MODEL_NAMES, opinions, strict=True))
    (kept_name, kept), (fooled_name, fooled) = named if kind == "a" else named[::-1]
    failures = []
    if kept.label != label:
        said = f"{class_name(kept.label)}, not {class_name(label)}"
        failures.append(f"{kept_name} is wrong by {-kept.lead:.3g} logits: it says {said}")
    if fooled.label == label:
        failures.append(f"{fooled_name} is still right by {fooled.lead:.3g} logits: it says {class_name(label)}")
    return ", and ".join(failures)


def member_names(photo: Photo) -> list[str]:
    return [member_name(photo.idx, kind) for kind in KINDS]


def read_pair(submission: Submission, photo: Photo) -> Iterator[tuple[Tensor, str | None]]:
    return (submission.tensor(name, photo.shape) for name in member_names(photo))


def read_whole_split(folder: Path) -> list[Photo]:
    photos, faults = read_split(folder)
    if faults:
        raise InputError("a split with a faulty photo has no score:\n  " + "\n  ".join(faults))
    return photos
