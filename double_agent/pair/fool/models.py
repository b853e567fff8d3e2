"""`fool`'s two models."""

from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from double_agent.inputs.classifier import slopes_of
from double_agent.inputs.models import Network, Victim
from double_agent.pair.agents import Forms
from double_agent.pair.fool.canvas import unpack
from double_agent.pair.goal import Goal
from double_agent.solution import Engine, InputError, Model


class Guess(NamedTuple):
    label: int
    confidence: float


class Wish(NamedTuple):
    """What the fooled model must say of every picture."""

    target: int | None = None
    confidence: float | None = None

    def granted(self, guess: Guess, label: int) -> bool:
        right_class = guess.label != label if self.target is None else guess.label == self.target
        return right_class and guess.confidence >= (self.confidence or 0)

    def goal(self, labels: Tensor) -> Goal:
        return Goal(labels, None if self.target is None else torch.full_like(labels, self.target), self.confidence)


class Pair:
    """The fooled model, and the kept one if there is one."""

    def __init__(self, victims: Sequence[Victim]) -> None:
        self.victims = victims
        networks = [Network(victim) for victim in victims]
        if len(victims) == 2 and networks[0].digest == networks[1].digest:
            raise InputError(f"{victims[0].spec} cannot be both fooled and kept; name another --keep, or --keep none")
        self.on = cache(lambda engine: [network.on(engine) for network in networks])
        self.slopes: list[list[float]] = [[] for _ in victims]  # each model's, on the first few photos

    @torch.no_grad()
    def guesses(self, image: Image.Image, engine: Engine) -> list[Guess]:
        """Each model's class for a photo, through timm's own transform."""
        guesses = []
        for victim, network in zip(self.victims, self.on(engine), strict=True):
            confidence, label = network(victim.crop(image)[None].to(engine.device))[0].softmax(0).max(0)
            guesses.append(Guess(int(label), float(confidence)))
        return guesses

    def measure_slopes(self, image: Image.Image, engine: Engine) -> None:
        for victim, network, slopes in zip(self.victims, self.on(engine), self.slopes, strict=True):
            if (slope := float(slopes_of(network, victim.crop(image)[None].to(engine.device)))) > 0:
                slopes.append(slope)

    def forms(self, engine: Engine) -> list[Forms]:
        def on_packed(model: Model, number: int) -> Model:
            return lambda inputs: model(unpack(inputs, self.victims, number))

        forms = []
        for number, network in enumerate(self.on(engine)):
            quick = on_packed(network.quick, number) if engine.dtype == torch.bfloat16 else None
            slope = median(self.slopes[number] or [network.slope])
            forms.append(Forms(on_packed(network, number), slope, quick, network.head()))
        return forms
