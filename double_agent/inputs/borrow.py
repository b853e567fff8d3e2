"""Using a caller's models, and leaving them as they were."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from double_agent.solution import Model


@contextmanager
def borrowed(device: torch.device, *models: Model) -> Iterator[list[Model]]:
    """The models in evaluation mode, with gradients on and autocast off, whatever the caller has set.

    A hook finds the modules that a plain function calls: in training mode they would give other
    predictions from run to run, and their batch norms would learn from the attack.
    """
    if not all(map(callable, models)):
        raise ValueError("a model must be a module or a function")
    thread, switched = threading.get_ident(), []

    def to_evaluation_mode(module: nn.Module, _: object = None) -> None:
        if module.training and threading.get_ident() == thread:
            for part in module.modules():
                if part.training:
                    part.training = False
                    switched.append(part)

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),  # a compiled graph allows one backward pass, and one batch size
        warnings.catch_warnings(),
        register_module_forward_pre_hook(to_evaluation_mode),
    ):
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        try:
            usable = [differentiable(model) for model in models]
            for module in (part for model in usable if isinstance(model, nn.Module) for part in model.modules()):
                to_evaluation_mode(module)
            yield usable
        finally:
            for module in switched:
                module.training = True


def differentiable(model: Model) -> Model:
    """Autograd refuses weights that were made in inference mode, but takes copies of them."""
    frozen = isinstance(model, nn.Module) and any(t.is_inference() for t in (*model.parameters(), *model.buffers()))
    return copy.deepcopy(model) if frozen else model
