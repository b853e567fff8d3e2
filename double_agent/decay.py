"""How a stride shrinks over a search."""

import math

from torch import Tensor


def on_cosine[Share: (float, Tensor)](first: float, last: float, done: Share) -> Share:
    """From `first` to `last`, slowly at both ends, as the share that is done goes from 0 to 1."""
    wave = (math.pi * done).cos() if isinstance(done, Tensor) else math.cos(math.pi * done)
    return last + (first - last) * (1 + wave) / 2
