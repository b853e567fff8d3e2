"""A user's classifiers, as the search's agents."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from double_agent.inputs.attention import with_attention
from double_agent.solution import Agent, Judge, Model

SLOPE = 10  # logits are scaled until a unit of norm moves them this far, so that their own scale does not matter
SPARE = 0.001  # in those logits. Less than the contest's, as there is no other machine's arithmetic to allow for
GPU_SPARE = 0.02  # TF32 scatters with the batch's size


def as_agent(
    model: Model, slope: float, device: torch.device, quick: Model | None = None, head: Tensor | None = None
) -> Agent:
    """`slope` is how far a unit of norm moves the model's logits, and `quick` is the model in low precision."""

    def scaled(form: Model) -> Model:
        return lambda inputs: form(inputs) * (SLOPE / slope)

    exact = partial(with_attention, scaled(model))
    judge = Judge(scaled(model), SPARE if device.type == "cpu" else GPU_SPARE)
    return Agent(partial(with_attention, scaled(quick)) if quick else exact, exact, [judge], head)


def roles(agents: Sequence[Agent]) -> tuple[Agent, Agent]:
    """The fooled agent and the kept one. If none is kept, one with no judges stands in: it never objects."""
    return agents[0], agents[1] if len(agents) > 1 else agents[0]._replace(judges=())
