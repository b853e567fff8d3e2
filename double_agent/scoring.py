"""The official scoring module's two functions."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from double_agent.contest.grader import PLAIN, Grader, Scorecard, read_pair
from double_agent.contest.submission import Submission
from double_agent.solution import Photo, open_image

type Target = Mapping[str, Any]  # {"idx", "image_path", "label"}


def as_photo(target: Target) -> Photo:
    path = Path(target["image_path"])
    with open_image(path) as image:
        return Photo(target.get("idx", 0), path, target.get("label", 0), (3, image.height, image.width))


def build_preds(zip_path: str | Path, targets: Sequence[Target]) -> list[tuple[Tensor, Tensor]]:
    """The official function: (delta_a, delta_b) for each target, with zeros for what is missing or invalid."""
    with Submission(zip_path) as submission:
        return [(a, b) for (a, _), (b, _) in (read_pair(submission, as_photo(target)) for target in targets)]


default_grader = cache(Grader)


def compute_score(preds: Sequence[tuple[Tensor, Tensor]], targets: Sequence[Target], verbose: bool = True) -> float:
    """The official function: the score from 0 to 1."""
    pairs = zip(preds, targets, strict=True)
    card = Scorecard([default_grader().mark(as_photo(t), [(a, None), (b, None)])[PLAIN] for (a, b), t in pairs])
    if verbose:
        print(card)
    return card.score / 100
