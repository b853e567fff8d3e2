"""`disagree` in whole grey levels."""

import pytest
import torch
from helpers import linear
from hypothesis import given, settings
from hypothesis import strategies as st

from double_agent import disagree
from double_agent.pair.levels import walk_on_levels
from double_agent.pair.search import Pixels
from double_agent.solution import Agent, Clock, Judge, Output, pose


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([2, 16, 256, 65536]), st.booleans())
def test_an_answer_is_whole_levels_and_holds_as_such(seed, levels, keeping):
    torch.manual_seed(seed)
    fool, keep = (linear(torch.randn(3, 192), torch.zeros(3)) for _ in range(2))
    images = torch.rand(3, 3, 8, 8)  # not on the levels themselves
    labels = fool(images).argmax(1)
    result = disagree(fool, keep if keeping else None, images, labels, levels=levels)
    steps = (images + result.perturbations) * (levels - 1)
    assert result.success.all() and (steps - steps.round()).abs().max() < 2e-7 * levels
    saved = steps.round() / (levels - 1)
    assert saved.min() >= 0 and saved.max() <= 1 and (fool(saved).argmax(1) != labels).all()
    assert not keeping or (keep(saved).argmax(1) == labels).all()


def test_a_change_far_below_a_level_becomes_a_few_whole_ones():
    """In floats every value moves by 0.03 levels. In whole levels the 11 steepest move by one."""
    slopes = torch.linspace(1, 2, 300)
    image = torch.full((1, 3, 10, 10), 128 / 255)
    lead = float(slopes[-10:].sum() + 0.2) / 255
    model = linear(torch.stack([0 * slopes, slopes]), [lead + float(slopes @ image.flatten()), 0.0])
    result = disagree(model, None, image, [0], levels=256)
    assert (result.perturbations.flatten() * 255).round().tolist() == [0] * 289 + [1] * 11


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_answer_survives_rounding_down(dtype):
    torch.manual_seed(0)
    model = linear(torch.randn(3, 192), 9 * torch.eye(3)[0]).to(dtype)
    images = torch.randint(40, (50, 3, 8, 8)).to(dtype) / 255
    result = disagree(model, None, images, [0] * 50, levels=256, effort="fast")
    sums = 255 * (images + result.perturbations)
    assert result.success.all() and result.perturbations.any() and sums.floor().equal(sums.round())


@pytest.mark.parametrize("levels", [4096, 65536, 2**20])
def test_fine_levels_cost_next_to_nothing(levels):
    torch.manual_seed(0)
    model = linear(torch.randn(3, 48), 9 * torch.eye(3)[0])
    images = torch.rand(50, 3, 4, 4)
    floats, whole = (disagree(model, None, images, [0] * 50, levels=n, effort="normal") for n in (None, levels))
    assert whole.success.all() and torch.allclose(whole.norms, floats.norms, rtol=0.01, atol=0.002)


@pytest.mark.parametrize("levels", [1, 2.5, "256"])
def test_bad_levels(levels):
    with pytest.raises(ValueError, match="levels"):
        disagree(linear(torch.eye(2), [0.0, 0.0]), None, torch.rand(1, 2), [0], levels=levels)


def test_a_quick_form_that_is_fooled_too_soon_gives_no_false_answer():
    image, slopes = torch.full((1, 3, 10, 10), 128 / 255), torch.linspace(1, 2, 300)
    weights, level = torch.stack([0 * slopes, slopes]), float(slopes @ image.flatten())
    model, quick = linear(weights, [level + 1, 0.0]), linear(weights, [level + 0.9, 0.0])
    fool = Agent(lambda x: Output(quick(x), x), lambda x: Output(model(x), x), [Judge(model, 0.001)])
    problem = pose(fool, fool._replace(judges=()), Pixels(image), torch.tensor([0]), Clock())
    (answer,) = walk_on_levels(problem, 0.001 * slopes[None], torch.tensor([[1 / 255]]), steps=3)
    assert 1 < float(slopes @ answer.delta) < 1.1
