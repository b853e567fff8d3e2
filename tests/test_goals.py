"""A target and a confidence, in the library and in `fool`."""

import math

import pytest
import torch
from helpers import CAT, linear, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from double_agent import disagree
from double_agent.cli import main
from double_agent.inputs.classes import class_names, find_class
from double_agent.inputs.models import RESNET_18, VIT_TINY, Network, Victim
from double_agent.pair.goal import Goal
from double_agent.solution import InputError

GREY = torch.full((1, 1, 2, 2), 0.5)
# Class 0 has a logit of 1. Classes 1 to 3 have 0, and each gains 10 for a unit of its own pixel.
AXES = linear(10 * torch.eye(4) * torch.tensor([0, 1, 1, 1]), [1.0, -5, -5, -5])
NAMES = class_names(1000, {})


@given(st.integers(0, 10**6), st.sampled_from([None, 0.1, 0.6, 0.999]), st.booleans(), st.sampled_from([1, 30]))
def test_a_goal_is_met_just_where_the_probabilities_say_so(seed, confidence, targeted, scale):
    logits = scale * torch.randn(200, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    goal = Goal(torch.full([200], 2), torch.full([200], 1) if targeted else None, confidence)
    surest, said = logits.softmax(1).max(1)
    assert goal.met(logits).equal((said == 1 if targeted else said != 2) & (surest > (confidence or 0)))
    leaf = logits.float().requires_grad_()
    assert torch.autograd.grad(goal.margins(leaf).amax(1).sum(), leaf)[0].isfinite().all()


def test_a_target_is_reached_by_the_shortest_way():
    result = disagree(AXES, None, GREY.repeat(2, 1, 1, 1), [0, 0], target=[2, 3], effort="normal", batch_size=1)
    assert torch.allclose(result.perturbations.flatten(1), 0.1 * torch.eye(4)[2:], atol=0.003)


@pytest.mark.parametrize("target", [None, 1])
def test_a_confidence_is_reached_and_not_overshot(target):
    two = linear(torch.tensor([[0.0, 0, 0, 0], [10, 0, 0, 0]]), [1.0, -5])
    result = disagree(two, None, GREY, [0], target=target, confidence=0.9, effort="normal")
    assert result.norms.item() == pytest.approx((1 + math.log(9)) / 10, rel=0.01)
    assert two(GREY + result.perturbations).softmax(1)[0, 1] >= 0.9


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([None, 256]), st.sampled_from(["fast", "normal"]))
def test_each_image_gets_its_own_target_and_the_kept_model_stays_right(seed, levels, effort):
    torch.manual_seed(seed)
    weights = torch.randn(2, 6, 192)
    fool, keep = (linear(weight, -weight.sum(1) / 2) for weight in weights)
    images = torch.rand(5, 3, 8, 8)
    labels = keep(images).argmax(1)
    targets = (labels + torch.randint(1, 6, (5,))) % 6
    options = {"target": targets, "confidence": 0.8, "levels": levels, "effort": effort, "batch_size": 3}
    result = disagree(fool, keep, images, labels, **options)
    surest, said = fool(images + result.perturbations).softmax(1).max(1)
    assert result.success.all() and said.equal(targets) and (surest >= 0.8).all()
    assert keep(images + result.perturbations).argmax(1).equal(labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 0}, "label of image 0"),
        ({"target": 4}, "from 0 to 3"),
        ({"target": [1, 2]}, "target must be 1 integers"),
        ({"target": "toaster"}, "target must"),
        ({"confidence": 90}, "probability"),
        ({"confidence": 1}, "below 1"),
    ],
)
def test_a_bad_goal(options, message):
    with pytest.raises(ValueError, match=message):
        disagree(AXES, None, GREY, [0], **options)


@pytest.mark.parametrize(
    ("wanted", "index"),
    [("859", 859), (" Toaster", 859), ("toaster (859)", 859), ("n04442312", 859), ("tabby_cat", 281)],
)
def test_a_class_by_number_or_name(wanted, index):
    assert find_class(wanted, NAMES) == index


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("toster", "no class .* toaster"),
        ("maillot", r"several .* \(638\), .* \(639\)"),
        ("cat", "tabby"),
        ("1000", "999"),
    ],
)
def test_an_unknown_or_ambiguous_class_lists_the_nearest(wanted, message):
    with pytest.raises(InputError, match=message):
        find_class(wanted, NAMES)


def test_the_cat_becomes_a_toaster_as_a_file(tmp_path, weights, capsys):
    command = ["fool", str(CAT), "--out", str(tmp_path), "--effort", "fast"]
    assert main([*command, "--target", "toaster", "--confidence", "0.9"]) == 0
    (row,) = rows_of(tmp_path / "results.csv")
    assert (row["target_class"], row["least_confidence"], row["success"]) == ("859", "0.9", "1")
    picture = Image.open(tmp_path / row["image"])
    fooled, kept = (Network(v)(v.crop(picture)[None])[0] for v in map(Victim.parse, (VIT_TINY, RESNET_18)))
    assert fooled.softmax(0)[859] >= 0.9 and kept.argmax() == 285
    assert main(command) == 2 and "other photos, models or options" in capsys.readouterr().err
