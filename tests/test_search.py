"""The search, through `disagree`, on models whose optimum is known."""

import copy
import itertools
import math

import pytest
import torch
from helpers import linear
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from double_agent import disagree, solution
from double_agent.pair import search as pair
from double_agent.pair.agents import Forms, pursue
from double_agent.pair.goal import Goal
from double_agent.pair.outward import Leg
from double_agent.pair.race import Race, run_race

GREY = torch.full((1, 1, 2, 2), 0.5)


def two_classes(normal, lead, image=GREY):
    """Class 0 leads by lead - <normal, delta>."""
    normal = torch.tensor(normal, dtype=torch.float32)
    return linear(torch.stack([0 * normal, normal]), [lead + float(normal @ image.flatten()), 0.0])


def small_net(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5), nn.Flatten(), nn.Linear(8 * 6 * 8, 5)
    return nn.Sequential(*layers)


@given(st.integers(0, 10**6), st.integers(2, 16), st.integers(1, 5))
def test_finds_the_nearest_class_of_a_linear_model(seed, classes, count):
    torch.manual_seed(seed)
    weight = torch.randn(classes, 300) * (1 + 4 * torch.rand(classes, 1))
    images = 0.5 + 0.01 * torch.randn(count, 3, 10, 10)
    model = linear(weight, 3 * torch.randn(classes) - weight.sum(1) / 2)
    top, labels = model(images).detach().max(1)
    distances = (top[:, None] - model(images).detach()) / (weight[labels, None] - weight).norm(dim=2)
    result = disagree(model, None, images, labels, effort="normal", batch_size=3)
    assert result.success.all()
    assert torch.allclose(result.norms, distances.nan_to_num(math.inf).amin(1), rtol=0.005, atol=2e-4)


@pytest.mark.parametrize("effort", solution.EFFORTS)
@pytest.mark.parametrize(
    ("normal", "lead", "optimum"),
    [
        ([10, 10, 0, 0], 0.6, [0.1, -0.04, 0, 0]),
        ([10, 2, 0, 0], 0.8, [0.1, -0.1, 0, 0]),
        ([0, 10, 0, 0], -2, [0.1, -0.2, 0, 0]),
        ([0, 10, 0, 0], 2, [0.1, 0, 0, 0]),
    ],
    ids=["binds", "nearly parallel", "starts wrong", "idle"],
)
def test_the_kept_model_bends_the_optimum(normal, lead, optimum, effort):
    result = disagree(two_classes([10, 0, 0, 0], 1), two_classes(normal, lead), GREY, [0], effort=effort)
    assert result.success.all()
    assert result.perturbations.flatten().tolist() == pytest.approx(optimum, abs=0.02 if effort == "fast" else 0.003)


def test_best_finds_the_near_boundary_behind_a_misleading_gradient():
    """At the image the gradient points along the first axis, to a boundary at 0.4. A nearer one has no slope there."""

    def model(images):
        delta = images.flatten(1) - 0.5
        rival = delta[:, 0] + 4 * (delta[:, 1].abs() - 0.1).relu()
        return torch.stack([torch.full_like(rival, 0.4), rival], 1)

    norms = [disagree(model, None, GREY, [0], effort=effort).norms.item() for effort in ("normal", "best")]
    assert norms == pytest.approx([0.4, 0.8 / 17**0.5], rel=0.01)


def test_saturated_pixels_stay_and_the_others_make_up_for_them():
    image = torch.tensor([1, 0, 0.98, 1]).view(1, 1, 2, 2)
    result = disagree(two_classes([10, -10, 10, -10], 1.2, image), None, image, [0])
    assert result.perturbations.flatten().tolist() == pytest.approx([0, 0, 0.02, -0.1], abs=5e-4)


def test_an_image_that_succeeds_already_gets_zeros():
    result = disagree(two_classes([10, 0, 0, 0], -0.0012), two_classes([0, 10, 0, 0], 1), GREY, [0])
    assert result.success.all() and not result.perturbations.any()


def test_the_impossible_gives_zeros_and_an_infinite_norm():
    model = two_classes([10, 0, 0, 0], 1)
    perturbations, norms, success = result = disagree(model, model, GREY, [0], effort="fast")
    assert not success.any() and not perturbations.any() and norms.isinf().all() and not result.timed_out.any()


def test_a_time_out_is_told_from_a_failure():
    result = disagree(two_classes([10, 0, 0, 0], 1), None, GREY, [0], time_limit=1e-9)
    assert result.timed_out.all() and result.norms.isinf().all()


def test_progress_is_shown_on_request(capsys, monkeypatch):
    monkeypatch.setattr(solution, "STATUS_SECONDS", 0)
    for progress in (False, True):
        disagree(two_classes([10, 0, 0, 0], 1), None, GREY, [0], effort="fast", progress=progress)
        assert capsys.readouterr().err == "1 of 1 answers\n" * progress


@pytest.fixture
def first_landing_fails(monkeypatch):
    landings = iter([lambda *_: [solution.Answer()]])
    monkeypatch.setattr(solution, "land", lambda *given, land=solution.land: next(landings, land)(*given))


def test_a_climb_takes_over_where_the_search_does_not_land(first_landing_fails):
    result = disagree(two_classes([10, 0, 0, 0], 1), None, GREY, [0], effort="fast")
    assert result.success.all() and result.norms.item() == pytest.approx(0.1, rel=0.03)


def test_a_climbs_successes_are_kept_when_the_time_runs_out(monkeypatch):
    monkeypatch.setattr(solution.Clock, "left", lambda clock: 20 - clock.passes)
    assert disagree(cliff, None, GREY, [0]).norms.item() < 0.1


def test_a_model_may_use_cudnns_flags_and_the_settings_stay_as_they_were():
    model = two_classes([10, 0, 0, 0], 1)

    def with_flags(images):
        with torch.backends.cudnn.flags(enabled=False):
            return model(images)

    assert disagree(with_flags, None, GREY, [0]).success.all() and torch.backends.cudnn.allow_tf32


def test_success_is_checked_apart_from_the_search(monkeypatch):
    monkeypatch.setattr(pair, "pair_round", lambda *_: [solution.Answer(torch.full([4], 0.01), 0.02)])
    result = disagree(two_classes([10, 0, 0, 0], 1), None, GREY, [0])
    assert not result.success.any() and not result.perturbations.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_models_in_training_are_attacked_in_evaluation_mode_and_left_as_they_were(mode, wrap):
    model, images = small_net(0), torch.rand(3, 3, 8, 10)
    model[0].eval()
    reference = copy.deepcopy(model).eval()
    labels, modes, random_state = reference(images).argmax(1), [m.training for m in model], torch.get_rng_state()
    expected = disagree(reference, None, images, labels, effort="fast")
    with mode():
        result = disagree(wrap(model), None, images.clone(), labels.clone(), effort="fast")
    assert result.success.all() and torch.equal(result.perturbations, expected.perturbations)
    assert [m.training for m in model] == modes and torch.equal(torch.get_rng_state(), random_state)
    assert all(map(torch.equal, model.state_dict().values(), reference.state_dict().values(), strict=True))
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert torch.backends.cudnn.allow_tf32


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        assert disagree(two_classes([10, 0, 0, 0], 1), None, GREY, [0]).success.all()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (GREY * 255, [0], r"\[0, 1\]"),
        (GREY, [2], "from 0 to 1"),
        (GREY, [0, 1], "1 integers"),
        (GREY.byte(), [0], "float"),
    ],
)
def test_bad_arguments(images, labels, message):
    with pytest.raises(ValueError, match=message):
        disagree(two_classes([10, 0, 0, 0], 1), None, images, labels)


def test_ddn_follows_the_published_schedule():
    """The radius starts at 0.5 and shrinks by 5% with each success, down to the margin's 0.12."""

    def leads(delta):
        return 1 - 10 * delta[:, 0], torch.ones(1)

    run = solution.ddn(leads, torch.full((1, 4), -0.25), torch.full((1, 4), 0.75))
    norms = [float(best.norm()) for best in itertools.islice(run, 100)]
    assert len(norms) == 100 and norms[:3] == pytest.approx([0, 0.525, 0.525 * 0.95])
    assert 0.12 < norms[-1] < 0.121


def cliff(images):
    """A gentle slope leads to a boundary at 0.4. On the way there is a steep and narrow hill."""
    delta = images.flatten(1)[:, 0] - 0.5
    hill = 3 * torch.exp(-(((delta - 0.08) / 0.02) ** 2))
    return torch.stack([torch.full_like(hill, 0.4), delta + hill], 1)


def test_a_climb_from_inside_finds_the_cliff_that_a_jump_passes():
    fast, normal = (disagree(cliff, None, GREY, [0], effort=effort).norms.item() for effort in ("fast", "normal"))
    assert fast > 0.3 and normal == pytest.approx(0.08 - 0.02 * math.log(3 / 0.35) ** 0.5, rel=0.03)


@given(st.integers(0, 10**6))
def test_smooth_ground_ends_a_climb_early_and_at_the_nearest_point(seed):
    normal = torch.randn(4, generator=torch.Generator().manual_seed(seed))
    model = two_classes((10 * normal / normal.norm()).tolist(), 1)
    problem = pursue([Forms(model, slope=10)], pair.Pixels(GREY), Goal(torch.tensor([0])), solution.Clock())
    (answer,), smooth = run_race(problem, Race((Leg(steps=100, smooth_steps=10),)), [solution.Answer()])
    assert smooth == [True] and problem.clock.passes < 15 and answer.norm == pytest.approx(0.1, rel=0.005)
