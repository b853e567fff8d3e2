"""The solver's fast forms agree with the grader's pipeline and the unmodified models."""

import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import CAT
from hypothesis import example, given
from hypothesis import strategies as st

import solution
from solution import Batch, Window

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
    batch = Batch([Window(photo) for photo in photos])
    problem = batch.problem(None, None, [0] * len(photos), solution.Clock())
    delta = torch.randn_like(problem.low).clamp(problem.low, problem.high)
    for i, (photo, view) in enumerate(zip(photos, batch.view(delta, problem.ids, True), strict=True)):
        whole = batch.expand(delta[i], i)
        image = photo / 255 + whole
        assert image.min() > -1e-6 and image.max() < 1 + 1e-6
        assert (view - official(image)).abs().max() < 1e-3
        assert torch.equal(batch.true_view(delta, problem.ids)[i], official(image))
        assert torch.isclose(whole.double().norm(), delta[i].double().norm())
        assert torch.allclose(batch.flatten([batch.windows[i].shrink(whole)])[0], delta[i])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.5)])
def test_quick_models_equal_the_stock_ones(models, dtype, tolerance):
    inputs = official(solution.read_pixels(CAT) / 255)[None]
    for model, speed_up in zip(models, (solution.quick_resnet, solution.quick_vit), strict=True):
        assert (speed_up(model, dtype)(inputs) - model(inputs)).abs().max() < tolerance


@pytest.mark.parametrize(("rounded", "factor"), [(True, 1 + 2**-10), (False, 1)])
def test_tf32_keeps_ten_bits_of_inputs_and_weights(rounded, factor):
    conv, value = torch.nn.Conv2d(1, 1, 1, bias=False).requires_grad_(False), 1 + 0.75 * 2**-10
    conv.weight.fill_(value)
    assert solution.imitate_tf32(conv, rounded)(torch.full((1, 1, 1, 1), -value)).item() == -(factor**2)
    assert conv.weight.item() == value
