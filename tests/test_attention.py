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


@pytest.mark.parametrize(
    ("name", "options", "blocks"),
    [
        ("beit_base_patch16_224", {"embed_dim": 24, "num_heads": 3, "depth": 2}, 2),
        ("eva02_tiny_patch14_224", {"depth": 2}, 2),
        ("vit_small_patch16_dinov3", {"depth": 2}, 2),
        ("cait_xxs24_224", {"depth": 1}, 2),
        ("xcit_nano_12_p16_224", {"depth": 1}, 2),
        ("convit_tiny", {"depth": 3, "local_up_to_layer": 1}, 2),
        ("pit_ti_distilled_224", {"depth": [1, 1, 1]}, 3),
    ],
)
def test_it_is_read_in_any_family_fused_or_not(name, options, blocks):
    """Blocks in which no class token takes part do not count."""
    torch.manual_seed(0)
    model, images, seen = timm.create_model(name, **options).eval(), torch.rand(2, 3, 224, 224), []
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    fused = with_attention(model, images).attention
    for layer in model.modules():
        if hasattr(layer, "attn_drop"):
            layer.fused_attn = False
            layer.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights[:, :, 0].sum(1)))
    assert torch.allclose(fused, with_attention(model, images).attention, atol=1e-5) and fused.shape[1] == blocks
    assert torch.allclose(fused[:, 0], seen[-blocks][:, -fused.shape[2] :], atol=1e-5)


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
