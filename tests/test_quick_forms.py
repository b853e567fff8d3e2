"""The solver's fast forms agree with the grader's pipeline and the unmodified models."""

import copy

import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import CAT, checkpoint
from hypothesis import example, given
from hypothesis import strategies as st

from double_agent import solution
from double_agent.inputs.models import Network, Victim
from double_agent.solution import Batch, graders_window

sides = st.integers(20, 900)


def official(image):
    resized = TF.resize(image.clamp(0, 1), size=256, interpolation=TF.InterpolationMode.BILINEAR)
    return TF.normalize(TF.center_crop(resized, 224), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=2))
@example([(256, 256), (256, 257)])
@example([(47, 61), (240, 1900)])
@example([(1, 1), (3, 200)])
@example([(1603, 2101), (1025, 1024)])
def test_fast_view_equals_torchvision(sizes):
    torch.manual_seed(0)
    photos = [torch.randint(256, (3, *size), dtype=torch.uint8).clamp(0, 255 - i) for i, size in enumerate(sizes)]
    batch = Batch([graders_window(photo) for photo in photos], solution.CPU, torch.float32)
    low, high = batch.box()
    delta, ids = torch.randn_like(low).clamp(low, high), torch.arange(len(photos))
    for i, (photo, view) in enumerate(zip(photos, batch.quick_view(delta, ids), strict=True)):
        whole = batch.windows[i].as_whole(batch.unflatten(delta[i], i))
        image = photo / 255 + whole
        assert image.min() > -1e-6 and image.max() < 1 + 1e-6
        assert (view - official(image)).abs().max() < 1e-3
        assert torch.equal(batch.true_view(delta, ids)[i], official(image))
        assert torch.isclose(whole.double().norm(), delta[i].double().norm())
        assert torch.equal(batch.flatten(batch.unflatten(delta[i], i), i), delta[i])
        assert torch.allclose(batch.flatten(whole, i), delta[i], atol=1e-5)


@pytest.mark.parametrize("quick", [True, False])
def test_every_form_of_an_agent_equals_the_stock_model(models, quick):
    inputs = official(solution.read_pixels(CAT) / 255)[None]
    roles = solution.make_roles(models, solution.Engine(solution.CPU, quick))
    for model, (agent, _) in zip(models, (roles["b"], roles["a"]), strict=True):
        assert (agent.quick(inputs).logits - model(inputs)).abs().max() < solution.QUICK_DOUBT / 2
        assert (agent.exact(inputs).logits - model(inputs)).abs().max() < 1e-3
        assert (agent.judges[0].model(inputs) - model(inputs)).abs().max() < 1e-4


def test_the_quick_vits_attention_is_timms(models):
    vit, inputs, seen = copy.deepcopy(models[1]), official(solution.read_pixels(CAT) / 255)[None], []
    for block in vit.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights[:, :, 0, 1:].sum(1)))
    vit(inputs)
    attention = solution.quick_vit(models[1], torch.float32)(inputs).attention
    assert torch.allclose(attention, torch.stack(seen, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("modes", "last_bits"), [(["rounded"] * 2, 3), (["rounded", "truncated"], 2), (["truncated"] * 2, 0)]
)
def test_tf32_keeps_ten_bits_of_inputs_and_weights(modes, last_bits):
    value = 1 + 0.75 * 2**-10
    model = torch.nn.Sequential(*(torch.nn.Conv2d(1, 1, 1, bias=False) for _ in range(2))).requires_grad_(False)
    for conv in model:
        conv.weight.fill_(value)
    result = solution.imitate_tf32(model, modes)(torch.full((1, 1, 1, 1), -value)).item()
    assert result == pytest.approx(-(1 + last_bits * 2**-10), abs=1e-5) and model[0].weight.item() == value


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_mambaout", "test_resnet"])
def test_any_timm_model_gives_its_own_logits_and_gradient_on_the_quick_engine(tmp_path, name):
    victim = Victim.parse(checkpoint(tmp_path, name))
    plain = Network(victim)
    placed = plain.on(solution.Engine(solution.CPU, quick=True))
    images = torch.rand(2, 3, *victim.size, requires_grad=True)
    logits = [model(images) for model in (plain, placed)]
    slopes = [solution.gradient(values[:, 0], images) for values in logits]
    assert any(isinstance(layer, solution.Pointwise) for layer in placed.model.modules())
    assert torch.allclose(*logits, atol=1e-5) and (slopes[0] - slopes[1]).norm() < 0.01 * slopes[0].norm()
