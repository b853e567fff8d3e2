"""The two published baselines, for the benchmark."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.contest.student import Contest
from double_agent.solution import Model, preprocess

ADAM_RATE, ADAM_STEPS = 1e-3, 100  # our choice: the published description gives neither


def offset(models: Sequence[Model], image: Tensor, label: int) -> tuple[list[Tensor], int]:
    """Every value is 1e-4 times the photo's mean."""
    return [torch.full_like(image, 1e-4 * float(image.mean()))] * 2, 0


def adam(models: Sequence[Model], image: Tensor, label: int) -> tuple[list[Tensor], int]:
    """Minimise CE(kept) - CE(fooled) within +-0.005, and stop at the first success."""
    target, deltas, passes = torch.tensor([label], device=image.device), [], 0
    for keep, fool in (models, models[::-1]):
        delta = torch.zeros_like(image, requires_grad=True)
        optimiser, found = torch.optim.Adam([delta], ADAM_RATE), torch.zeros_like(image)
        for _ in range(ADAM_STEPS):
            inputs = preprocess([(image + delta).clamp(0, 1)])
            kept, fooled = keep(inputs), fool(inputs)
            passes += 2
            if kept.argmax() == label != fooled.argmax():
                found = delta.detach()
                break
            optimiser.zero_grad()
            (F.cross_entropy(kept, target) - F.cross_entropy(fooled, target)).backward()
            optimiser.step()
            delta.data.clamp_(-0.005, 0.005)
        deltas.append(found)
    return deltas, passes


BASELINES = {"offset": offset, "adam": adam}


def run_baseline(name: str, split: Path, out: Path, models: str | None, device: str | None) -> int:
    """Write the baseline's submission, and give its number of passes."""
    contest = Contest(split, models, device)
    passes = []

    def attack(image: Tensor, label: int) -> list[Tensor]:
        deltas, count = BASELINES[name](contest.models, image, label)
        passes.append(count)
        return deltas

    contest.write_zip(out, attack)
    return sum(passes)
