"""How a stride shrinks over a search."""

import math


def on_cosine(first: float, last: float, done: float) -> float:
    """From `first` to `last`, slowly at both ends, as the share that is done goes from 0 to 1."""
    return last + (first - last) * (1 + math.cos(math.pi * done)) / 2
