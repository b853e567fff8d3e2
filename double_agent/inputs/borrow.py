"""Using a caller's models, and leaving them as they were."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from double_agent.solution import Model


def set_mode(module: nn.Module, training: bool) -> None:
    """Through the module's own `train`, in which some do work, such as merging weights."""
    if getattr(module, "training", training) != training:  # a frozen script has no mode
        with suppress(NotImplementedError):  # nor has an exported program
            module.train(training)


def restore_modes(modes: dict[nn.Module, bool]) -> None:
    """Parents come first, since a module's `train` sets its children's mode too."""
    for module, training in modes.items():
        set_mode(module, training)


@contextmanager
def evaluating(parts: list[nn.Module]) -> Iterator[None]:
    """These modules as after `eval()`. They work on copies of their buffers, since some learn in that mode too."""
    with ExitStack() as undo:
        for part in parts:
            for name, buffer in list(part.named_buffers(recurse=False)):
                undo.callback(setattr, part, name, buffer)
                setattr(part, name, buffer.clone())
        undo.callback(restore_modes, {part: getattr(part, "training", False) for part in parts})
        for part in parts:
            set_mode(part, training=False)
        yield


@contextmanager
def borrowed(device: torch.device, *models: Model) -> Iterator[list[Model]]:
    """The models in evaluation mode, with gradients on and autocast off, whatever the caller has set.

    A hook finds the modules that a plain function calls: in training mode they would give other
    predictions from run to run, and their batch norms would learn from the attack.
    """
    if not all(map(callable, models)):
        raise ValueError("a model must be a module or a function")
    thread = threading.get_ident()
    taken: set[nn.Module] = set()

    def take(module: object, _: object = None) -> None:
        if isinstance(module, nn.Module) and module not in taken and threading.get_ident() == thread:
            parts = [part for part in module.modules() if part not in taken]
            taken.update(parts)
            give_back.enter_context(evaluating(parts))

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),  # a compiled graph allows one backward pass, and one batch size
        warnings.catch_warnings(),
        ExitStack() as give_back,
        register_module_forward_pre_hook(take),
    ):
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        usable = [differentiable(model) for model in models]
        for model in usable:
            take(model)
        yield usable


def differentiable(model: Model) -> Model:
    """Autograd refuses weights that were made in inference mode, but takes copies of them."""
    frozen = isinstance(model, nn.Module) and any(weight.is_inference() for weight in model.parameters())
    return copy.deepcopy(model) if frozen else model
