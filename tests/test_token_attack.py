"""The token attacks, on small models."""

import pytest
import torch
from helpers import linear
from hypothesis import given
from hypothesis import strategies as st

from double_agent import token_attack
from double_agent.solution import Clock
from double_agent.tokens.attack import attack_batch, verify
from double_agent.tokens.batch import Threat

GREY = torch.full((1, 3, 16, 16), 128 / 255)


def model_of(slopes, lead, image=GREY):
    """Class 0 leads by lead - <slopes, change>."""
    slopes = slopes.flatten()
    return linear(torch.stack([0 * slopes, slopes]), [lead + float(slopes @ image.flatten()), 0.0])


@given(
    seed=st.integers(0, 10**6),
    patch=st.sampled_from([1, 2, 4, 8]),
    budget=st.integers(1, 6),
    linf=st.sampled_from([None, 1, 8]),
    method=st.sampled_from(["race", "paper"]),
)
def test_a_break_is_a_real_image_within_the_budget(seed, patch, budget, linf, method):
    torch.manual_seed(seed)
    model, pixels = linear(torch.randn(4, 3 * 16 * 24) / 10, torch.zeros(4)), torch.randint(256, (4, 3, 16, 24))
    labels = model(pixels / 255).argmax(1)
    labels[0] = (labels[0] + 1) % 4
    result = token_attack(model, pixels / 255, labels, budget=budget, patch=patch, linf=linf, method=method)
    levels = (result.images * 255).round()
    assert torch.equal(levels / 255, result.images) and levels.min() >= 0 and levels.max() <= 255
    change = (levels - pixels).abs()
    touched = change.unfold(2, patch, patch).unfold(3, patch, patch).amax((1, 4, 5)) > 0
    assert touched.sum((1, 2)).max() <= budget and change.max() <= (linf or 255)
    assert torch.equal(result.broken, model(result.images).argmax(1) != labels)
    assert result.clean_correct.tolist() == [False, True, True, True] and result.passes[0] == 1
    assert result.passes.max() <= 101 and (result.passes[~result.broken] == 101).all()


def test_the_papers_steps_are_signs_in_the_most_salient_patch():
    slopes = torch.full((3, 16, 16), 0.01)
    slopes[:, 8:, :8] = -1
    result = token_attack(model_of(slopes, 192 * 9.5 / 255), GREY, [0], patch=8, method="paper", step=2 / 255)
    assert result.passes.item() == 1 + 5
    assert torch.equal((result.images[0] * 255).round(), torch.where(slopes < 0, 118.0, 128.0))


def test_the_papers_step_is_a_tenth_of_the_pixel_range():
    result = token_attack(model_of(torch.ones(3, 16, 16), 768 * 0.15), GREY, [0], method="paper")
    assert result.passes.item() == 1 + 2 and (result.images * 255).round().unique().tolist() == [128 + 51]


def test_the_race_leaves_a_salient_patch_that_cannot_move():
    image, slopes = GREY.clone(), torch.zeros(3, 16, 16)
    image[..., :8, :8], slopes[:, :8, :8], slopes[:, 8:, 8:] = 1, 1, 0.5
    model = model_of(slopes, 10, image)
    options = [{"method": "paper"}, {"method": "paper", "unclipped": True}, {"method": "race"}]
    assert [token_attack(model, image, [0], patch=8, **o).broken.item() for o in options] == [False, True, True]


@pytest.mark.parametrize(("lead", "broken"), [(190, True), (200, False)])
def test_a_false_alarm_of_the_quick_model_is_no_break(lead, broken):
    black, one = 0 * GREY, torch.tensor([1])
    model, quick = (model_of(torch.ones(3, 16, 16), its_lead, black) for its_lead in (lead, 1))
    result = attack_batch(model, black, one - 1, one, Threat(8), "race", None, Clock(), quick)
    assert result.broken.item() == broken and 3 < result.passes.item() <= 101


@pytest.mark.parametrize(
    ("value", "width", "linf", "counts"),
    [(1, 8, None, True), (1, 9, None, False), (1.2, 8, None, False), (0.9001, 8, None, False), (1, 8, 126, False)],
)
def test_the_check_stands_apart_from_the_attack(value, width, linf, counts):
    image, model = GREY.clone(), model_of(torch.ones(3, 16, 16), 1)
    image[..., :8, :width] = value
    assert verify(model, GREY, image, torch.tensor([0]), torch.tensor([1]), Threat(8, linf)).item() == counts


@pytest.mark.parametrize(
    ("options", "message"), [({"patch": 5}, "divide"), ({"budget": 2}, "budget"), ({"linf": 0.03}, "linf")]
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        token_attack(model_of(torch.ones(3, 16, 16), 1), GREY, [0], **options)


def test_the_race_finds_a_patch_whose_strength_shows_only_under_attack():
    """Twenty patches are more salient at first, but only the last one can break the model."""
    slopes = torch.zeros(64)
    slopes[:20], slopes[63] = 0.1, 0.05

    def model(images):
        means = torch.nn.functional.avg_pool2d(images.mean(1, keepdim=True) - 128 / 255, 2).flatten(1)
        rival = means @ slopes + 40 * means[:, 63].relu() ** 2
        return torch.stack([torch.full_like(rival, 5), rival], 1)

    assert not token_attack(model, GREY, [0], patch=2, method="paper").broken.item()
    assert token_attack(model, GREY, [0], patch=2).broken.item()


def test_the_race_keeps_the_most_salient_patch_though_the_sieve_drops_it():
    """The middle patch breaks the model alone, but goes dead once any other is touched. It takes ten passes."""

    def model(images):
        means = torch.nn.functional.avg_pool2d(images.mean(1, keepdim=True) - 128 / 255, 2).flatten(1)
        others = means.sum(1) - means[:, 27]
        alone = others.detach() == 0
        gains.append(means[:, 27] * alone)
        slowly = min(1, len([gain for gain in gains if gain.max() > 0.4]) / 10)
        rival = (1 + 12 * slowly) * gains[-1] + 0.01 * others
        return torch.stack([torch.full_like(rival, 5), rival], 1)

    gains, one = [], torch.tensor([1])
    result = attack_batch(model, GREY, one - 1, one, Threat(2), "race", None, Clock())
    assert result.broken.item() and result.passes.item() > 1 + 4 + 15
