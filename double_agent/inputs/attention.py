"""The class token's attention in a timm transformer, read as the model computes it, fused or not."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from double_agent.solution import Model, Output

SOFTMAXES = (Tensor.softmax, torch.softmax, F.softmax)


def first_row(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **options: Any
) -> Tensor:
    """Rows x heads x tokens: the first token's weights in a call of torch's fused attention."""
    scale = options.get("scale") or query.shape[-1] ** -0.5
    scores = scale * (query[..., :1, :] * key).sum(-1).float()  # as a matrix product, a GPU would need a C compiler
    if attn_mask is not None and attn_mask.is_floating_point():  # such as BEiT's bias for each pair of places
        scores = scores + attn_mask[..., 0, :]
    return scores.softmax(-1)


def grid_of(patches: int, images: Tensor) -> tuple[int, int]:
    """The rows and columns in which this many patches come nearest to tiling the images."""
    aspect = images.shape[2] / images.shape[3]
    return round(math.sqrt(patches * aspect)), round(math.sqrt(patches / aspect))


class Reader(TorchFunctionMode):
    """Every attention ends in a softmax, fused or not. The class token's is over the prefix and a grid of patches."""

    def __init__(self, images: Tensor, prefix: int) -> None:
        self.images = images
        self.prefix = prefix  # the class token, and any others that stand for no patch
        self.grids: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention:
            self.read(first_row(*args, **(kwargs or {})))
        elif func in SOFTMAXES and result.ndim == 4:
            self.read(result[:, :, 0])
        return result

    def read(self, weights: Tensor) -> None:
        patches = weights[..., self.prefix :]
        grid = grid_of(patches.shape[-1], self.images)
        if math.prod(grid) == patches.shape[-1] > 1 and patches.ndim == 3 and len(patches) == len(self.images):
            self.grids.append(patches.float().sum(1, keepdim=True).unflatten(2, grid))

    def attention(self) -> Tensor | None:
        """Rows x blocks x patches. Where a model pools its patches, each one's share is spread over the first grid."""
        if not self.grids:
            return None
        size = self.grids[0].shape[2:]
        spread = [F.interpolate(grid, size) * (grid.shape[2:].numel() / size.numel()) for grid in self.grids]
        return torch.cat(spread, 1).flatten(2)


def with_attention(model: Model, images: Tensor) -> Output:
    """One call of any module or function. It has attention if it runs a timm model in which a class token attends."""
    thread = threading.get_ident()
    readers: list[Reader] = []

    def find(module: Any, _: object) -> None:
        token = getattr(module, "cls_token", None)
        if isinstance(token, nn.Parameter) and not readers and threading.get_ident() == thread and images.ndim == 4:
            prefix = getattr(module, "num_prefix_tokens", token.shape[1:-1].numel())
            readers.append(reading.enter_context(Reader(images, prefix)))

    with ExitStack() as reading, register_module_forward_pre_hook(find):
        logits = model(images)
    return Output(logits, features=images, attention=readers[0].attention() if readers else None)
