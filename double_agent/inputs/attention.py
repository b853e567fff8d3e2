"""The class token's attention in a timm transformer, read by hooks, with its fused attention left on."""

import threading
from typing import Any

import torch
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from double_agent.solution import Model, Output


def class_token_row(layer: Any, qkv: Tensor) -> Tensor:
    """Rows x tokens, summed over the heads."""
    query, key, _ = qkv.unflatten(2, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    scores = layer.q_norm(query[:, :, :1]) @ layer.k_norm(key).mT
    return (layer.scale * scores[:, :, 0]).float().softmax(2).sum(1)


def with_attention(model: Model, images: Tensor) -> Output:
    """One call of any module or function. It has attention if it runs timm's attention with a class token."""
    thread = threading.get_ident()
    transformers: list[Any] = []
    layers: dict[nn.Module, nn.Module] = {}  # by their qkv
    rows = []

    def find(module: nn.Module, _: object) -> None:
        has_class_token = hasattr(module, "num_prefix_tokens") and getattr(module, "cls_token", None) is not None
        if has_class_token and not transformers and threading.get_ident() == thread:
            transformers.append(module)
            layers.update({layer.qkv: layer for layer in module.modules() if isinstance(layer, Attention)})

    def read(module: nn.Module, _: object, qkv: Tensor) -> None:
        if threading.get_ident() == thread and module in layers:
            rows.append(class_token_row(layers.pop(module), qkv)[:, transformers[0].num_prefix_tokens :])

    with register_module_forward_pre_hook(find), register_module_forward_hook(read):
        logits = model(images)
    one_grid = len({row.shape for row in rows}) == 1 and len(rows[0]) == len(images) and images.ndim == 4
    return Output(logits, features=images, attention=torch.stack(rows, 1) if one_grid else None)
