"""A token attack by either method, and the separate check of what it finds."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from double_agent.inputs.borrow import borrowed
from double_agent.inputs.classifier import Classifier, check_failures
from double_agent.inputs.tensors import checked_images, checked_labels, to_levels
from double_agent.solution import Clock, Model
from double_agent.tokens.batch import PASSES, SAME_LEVEL, Attack, Threat, ranks
from double_agent.tokens.race import race

METHODS = ("race", "paper")
PAPER_STEP = 0.1  # in pixel units


class TokenResult(NamedTuple):
    images: Tensor  # in [0, 1]: the adversarial image where there is one, else the original
    clean_correct: Tensor
    broken: Tensor  # checked apart from the attack; a clean error counts as broken
    passes: Tensor  # model passes spent on each image


class Series(NamedTuple):
    """One method and threat at rising budgets. A break carries up to the larger ones."""

    method: str
    threat: Threat
    budgets: tuple[int, ...]
    fewest: bool = False

    @property
    def title(self) -> str:
        return self.method + " --unclipped" * self.threat.unclipped

    @property
    def stages(self) -> int:
        return len(self.budgets) + self.fewest


def sign_steps(attack: Attack, budgets: Tensor, step: Tensor) -> None:
    """The paper's method: up to 100 sign steps, in the patches with the largest gradient."""
    values = attack.images.clone()
    rows = attack.live()
    _, slope = attack.probe(values, rows)
    mask = attack.spread(ranks(attack.threat.per_patch(slope.square())) < budgets[:, None])
    for _ in range(PASSES - 1):
        values[rows] = attack.bound(values[rows] + step * slope.sign() * mask[rows], rows)
        if not len(rows := attack.live()):
            return
        _, slope = attack.probe(values[rows], rows)


@torch.no_grad()
def verify(model: Model, originals: Tensor, images: Tensor, labels: Tensor, budgets: Tensor, threat: Threat) -> Tensor:
    """Whether each image is within the budget, is a real 8-bit image, and is misclassified in a batch of its own."""
    allowed = threat.changed(originals, images) <= budgets
    if not threat.unclipped:
        levels = (255 * images).round().clamp(0, 255)
        whole = (255 * images - levels).abs() < SAME_LEVEL
        near = (levels - (255 * originals).round()).abs() <= (threat.linf or 255)
        allowed &= (whole & near).flatten(1).all(1)
    logits = torch.cat([model(image[None].clone()) for image in images])
    return allowed & (logits.argmax(1) != labels)


def attack_batch(
    model: Model,
    images: Tensor,
    labels: Tensor,
    budgets: Tensor,
    threat: Threat,
    method: str,
    step: Tensor,
    clock: Clock,
    quick: Model | None = None,
) -> TokenResult:
    """`images` hold 8-bit values, `budgets` has each one's patches, and `quick` is the model in low precision."""
    attack = Attack(model, images, labels, threat, clock)
    if method == "paper":
        sign_steps(attack, budgets, step.to(images).view(-1, 1, 1))
    else:
        race(attack, budgets, None if threat.linf else quick)  # bfloat16 cannot tell neighbouring grey levels apart
    broken, found = ~attack.standing, attack.found
    if len(rows := broken.nonzero()[:, 0]):
        broken[rows] = verify(model, images[rows], found[rows], labels[rows], budgets[rows], threat)
    found[~broken] = images[~broken]
    check_failures(model, images[~broken])
    return TokenResult(found, ~(broken & (attack.passes == 1)), broken, attack.passes)


def token_attack(
    model: Model,
    images: Any,
    labels: Any,
    *,
    budget: int = 1,
    patch: int = 16,
    method: str = "race",
    linf: int | None = None,
    unclipped: bool = False,
    step: float | Sequence[float] = PAPER_STEP,
    batch_size: int = 16,
) -> TokenResult:
    """Try to break each image by changing at most `budget` patches of a `patch` x `patch` grid.

    `model` maps a batch in [0, 1] to logits. The N x C x H x W `images` are first rounded to 8 bits.
    `linf` limits each value's change, in grey levels. `step` is for `method="paper"`, in pixel units, and
    may differ by channel. `unclipped` lifts every bound on the values, as the paper's code does.
    """
    if not all(isinstance(number, Integral) for number in (budget, patch, batch_size)):
        raise ValueError("budget, patch and batch_size must be whole numbers")
    threat = Threat(patch, linf, unclipped)
    images = checked_images(images, model)
    labels = checked_labels(labels, images)
    if images.ndim != 4:
        raise ValueError(f"images must be N x C x H x W, not {tuple(images.shape)}")
    if not 1 <= budget <= (count := threat.patches(*images.shape[2:])):
        raise ValueError(f"budget must be from 1 to the {count} patches that there are")
    if method not in METHODS or batch_size < 1 or (linf is not None and (linf < 1 or linf % 1)):
        raise ValueError("method must be race or paper, and linf and batch_size must be whole numbers from 1")
    with borrowed(images.device, model) as (model,):
        model = Classifier(model, to_levels(images), labels)
        parts = [
            attack_batch(model, x, y, torch.full_like(y, budget), threat, method, torch.tensor(step), Clock())
            for x, y in zip(to_levels(images).split(batch_size), labels.split(batch_size), strict=True)
        ]
        return TokenResult(*map(torch.cat, zip(*parts, strict=True)))
