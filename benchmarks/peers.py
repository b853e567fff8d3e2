"""adv-lib's attacks, at their published settings. Install it with `pip install --no-deps adv-lib`."""

import math
import sys
from unittest.mock import Mock

import torch
from torch import Tensor

from double_agent.solution import Model

PEERS = ("DDN", "FMN", "ALMA")
ALMA_ALPHA = {100: 0.5, 500: 0.8, 1000: 0.9}  # by its steps


def run_peer(name: str, steps: int, model: Model, images: Tensor, classes: Tensor, targeted: bool = False) -> Tensor:
    """Each image's norm, which is infinite for a failure. `classes` are the labels, or else the targets."""
    sys.modules.setdefault("visdom", Mock())  # adv-lib imports it for plots that we do not ask for
    from adv_lib.attacks import alma, ddn, fmn

    if name == "DDN":
        found = ddn(model, images, classes, targeted, steps=steps, levels=None)
    elif name == "FMN":
        found = fmn(model, images, classes, norm=2, targeted=targeted, steps=steps)
    else:
        options = {"init_lr_distance": 0.1, "\N{GREEK SMALL LETTER ALPHA}": ALMA_ALPHA[steps]}
        found = alma(model, images, classes, targeted=targeted, num_steps=steps, **options)
    with torch.no_grad():
        failed = (model(found).argmax(1) == classes) != targeted
        return (found - images).flatten(1).norm(dim=1).masked_fill(failed, math.inf)
