"""The class token's attention, as the hooks read it from any timm transformer."""

import pytest
import timm
import torch

from double_agent import token_attack
from double_agent.inputs.attention import with_attention
from double_agent.tokens import race

SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 3, "num_classes": 5}


def small(name="vit_tiny_patch16_224", **options):
    torch.manual_seed(0)
    return timm.create_model(name, **SMALL | options).eval()


@pytest.mark.parametrize(
    "model",
    [small(), small(qk_norm=True), small(reg_tokens=2), small("deit_tiny_distilled_patch16_224")],
    ids=["plain", "normed queries", "registers", "distilled"],
)
def test_it_is_timms_own_attention(model):
    images, seen = torch.rand(2, 3, 32, 32), []
    output = with_attention(lambda images: model(images), images)
    for block in model.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights[:, :, 0, -16:].sum(1)))
    assert torch.allclose(model(images), output.logits, atol=1e-5)
    assert torch.allclose(output.attention, torch.stack(seen, 1), atol=1e-5)


def test_a_model_with_no_class_token_has_none():
    assert with_attention(small(class_token=False, global_pool="avg"), torch.rand(1, 3, 32, 32)).attention is None


@pytest.mark.parametrize(("patch", "budget"), [(1, 9), (4, 2), (8, 1), (16, 1)])
def test_the_race_draws_attention_to_the_attacked_tokens_at_any_patch_size(patch, budget, monkeypatch):
    pulled, drawn = [], race.attention_drawn
    monkeypatch.setattr(race, "attention_drawn", lambda output, blocks: pulled.append(output) or drawn(output, blocks))
    model, images = small(), torch.rand(1, 3, 32, 32)
    model.head.bias.data[0] = 100
    for block in model.blocks:
        block.attn.qkv.weight.data *= 20  # seeded weights attend to every token alike
    assert not token_attack(model, images, [0], patch=patch, budget=budget).broken.any()
    assert pulled[4].attention.log().mean() > pulled[0].attention.log().mean() + 0.01
