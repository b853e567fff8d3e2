"""The two published baselines, for the benchmark."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from double_agent.scoring import member_names, read_whole_split
from double_agent.solution import CPU, Model, add_member, load_models, pick_device, preprocess, read_pixels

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
    where, total = pick_device(device), 0
    pair = load_models(models, where)
    with zipfile.ZipFile(out, "w") as archive:
        for photo in read_whole_split(split):
            deltas, passes = BASELINES[name](pair, read_pixels(photo.path).to(where) / 255, photo.label)
            total += passes
            for member, delta in zip(member_names(photo), deltas, strict=True):
                add_member(archive, member, delta.to(CPU))
    return total
