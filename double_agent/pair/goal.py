"""What the fooled model must say: any wrong class, or a target, and how surely.

A goal turns logits into margins. Those look like the logits of a model that is wrong just where the goal is met,
so the search needs to know nothing of it.
"""

import math
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from double_agent.inputs.classifier import MASKED
from double_agent.solution import pick, wrong_logits

WARMTH = 0.6  # the temperature of a target's rivals, over its margin
LEAST_TEMPERATURE = 0.05  # in logits: at the smallest answer, many classes tie with the target


def check_confidence(confidence: Any) -> None:
    if confidence is not None and not (isinstance(confidence, Real) and 0 <= float(confidence) < 1):
        raise ValueError("confidence must be a probability below 1, such as 0.9")


def log_odds(logits: Tensor) -> Tensor:
    """Each class against all the others. For the likeliest, 1 - p would round to 0, so its others are summed apart."""
    top = logits.argmax(1)
    log_shares = logits.log_softmax(1)
    rest = (-wrong_logits(log_shares, top).exp()).log1p()
    rest = rest.scatter(1, top[:, None], wrong_logits(log_shares, top).logsumexp(1, keepdim=True))
    return log_shares - rest


def target_lead(logits: Tensor, targets: Tensor) -> Tensor:
    """Its value is exact. Its gradient pushes down every class that is near the top, and not the highest alone."""
    others = wrong_logits(logits, targets)
    exact = (pick(logits, targets) - others.amax(1)).detach()
    temperature = LEAST_TEMPERATURE + WARMTH * exact.abs()
    soft = pick(logits, targets) - temperature * (others / temperature[:, None]).logsumexp(1)
    return exact + (soft - soft.detach())


class Goal(NamedTuple):
    """It has a row for each image."""

    labels: Tensor
    targets: Tensor | None = None
    confidence: float | None = None  # the least probability of the target, or else of some wrong class

    @property
    def plain(self) -> bool:
        """Whether any wrong answer will do."""
        return self.targets is None and not self.confidence

    def of(self, rows: Tensor | slice) -> Self:
        return self._replace(labels=self.labels[rows], targets=None if self.targets is None else self.targets[rows])

    def margins(self, logits: Tensor) -> Tensor:
        """Rows x classes. A class beats the label's column where it meets the goal."""
        if self.plain:
            return logits
        if self.targets is None:
            margins = logits - pick(logits, self.labels)[:, None]
        else:
            leads = target_lead(logits, self.targets)
            margins = torch.full_like(logits, MASKED).scatter(1, self.targets[:, None], leads[:, None])
        if self.confidence:
            margins = margins.minimum(log_odds(logits) - math.log(self.confidence / (1 - self.confidence)))
        return margins.scatter(1, self.labels[:, None], 0)

    def met(self, logits: Tensor) -> Tensor:
        return self.margins(logits).argmax(1) != self.labels
