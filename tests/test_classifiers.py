"""Models and arguments in the forms that people write them."""

from types import SimpleNamespace

import pytest
import torch
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from double_agent import disagree, token_attack

torch.manual_seed(1)
NET = nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, 24), nn.Tanh(), nn.Linear(24, 6))
NET[-1].weight.data *= 8
IMAGES = torch.randint(256, (5, 3, 4, 4)) / 255
LABELS = NET(IMAGES).argmax(1)


def smallest_norms(model, images, labels):
    result = disagree(model, None, images, labels, effort="fast")
    assert result.success.all() and (result.norms > 0).all()
    return result.norms


def broken_images(model, images, labels):
    result = token_attack(model, images, labels, patch=2, budget=3)
    assert result.clean_correct.all() and result.broken.all()
    return result.images


ATTACKS = {"disagree": smallest_norms, "token_attack": broken_images}
each_attack = pytest.mark.parametrize("attack", ATTACKS.values(), ids=list(ATTACKS))
SAME_BOUNDARY = {
    "probabilities": lambda x: NET(x).softmax(1),
    "log probabilities": lambda x: NET(x).log_softmax(1),
    "tuple": lambda x: (NET(x), "features"),
    "dict": lambda x: {"hidden": None, "logits": NET(x)},
    "attribute": lambda x: SimpleNamespace(logits=NET(x)),
    "in place": lambda x: NET(x.mul_(2) / 2),
    "clamp": lambda x: NET(x.clamp(0, 1)),
    "squeezed": lambda x: NET(x).squeeze(),
    "as a 1 x 1 map": lambda x: NET(x)[:, :, None, None],
    "logits, then features": lambda x: (NET(x), NET[:-1](x)),
    "a class masked by minus infinity": lambda x: nn.functional.pad(NET(x), (0, 2), value=-torch.inf),
    "a class masked by the least float": lambda x: nn.functional.pad(NET(x), (0, 1), value=torch.finfo().min),
    "checkpointed": lambda x: checkpoint(NET, x, use_reentrant=False),
    "exported": torch.export.export(NET, (IMAGES,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module(),
    "compiled": torch.compile(NET),
}
HOPELESS = {
    "rounds": (lambda x: NET(x.round()), "gradient is zero"),
    "NaN gradient": (lambda x: NET(x + (x - x).sqrt()), "gradient is NaN"),
    "detached": (lambda x: NET(x.detach()), "no gradient"),
    "NaN": (lambda x: NET(x) * torch.nan, "NaN"),
    "random": (lambda x: NET(nn.functional.dropout(x)), "random"),
    "half": (nn.Sequential(nn.Flatten(), nn.Linear(48, 6)).half(), "cannot take torch.float32"),
    "sigmoid": (lambda x: NET(x)[:, 0].sigmoid(), "probability or a logit"),
    "classes": (lambda x: NET(x).argmax(1), "must return"),
    "features, then logits": (lambda x: (NET[:-1](x), NET(x)), "tuple"),
    "batch statistics": (lambda x: NET(x - x.mean(0) + 0.5), "other images in its batch"),
    "a trace of them": (lambda x: NET(x - 1e-4 * x.mean()), "other images in its batch"),
    "detached batch statistics": (lambda x: NET(x - x.detach().mean(0) + 0.5), "other images in its batch"),
    "batches of 5 only": (lambda x: NET(x.view(5, 48)), "batch of 1"),
    "batches of 1 only": (lambda x: NET(x.view(1, 48)), "batch of 5"),
    "reentrant": (lambda x: checkpoint(NET, x, use_reentrant=True), "use_reentrant=False"),
    "a name": ("resnet18", "a module or a function"),
}


@each_attack
@pytest.mark.parametrize("model", SAME_BOUNDARY.values(), ids=list(SAME_BOUNDARY))
def test_the_same_boundary_gives_the_same_result(attack, model):
    images = IMAGES.round()  # black and white, where a clamp has no gradient
    labels = NET(images).argmax(1)
    assert torch.allclose(attack(model, images, labels), attack(NET, images, labels), atol=0.005)


@given(st.floats(-6, 6))
def test_the_scale_of_the_logits_does_not_matter(exponent):
    norms = ATTACKS["disagree"](lambda x: NET(x) * 10**exponent, IMAGES, LABELS)
    assert norms.isfinite().all() and torch.allclose(norms, ATTACKS["disagree"](NET, IMAGES, LABELS), rtol=0.01)


@each_attack
@pytest.mark.parametrize("columns", [0, slice(1)])
def test_one_logit_is_two_classes(attack, columns):
    labels = NET(IMAGES)[:, 0] > 0
    expected = attack(lambda x: NET(x)[:, [0, 0]] * torch.tensor([0, 1]), IMAGES, labels)
    assert torch.equal(attack(lambda x: NET(x)[:, columns], IMAGES, labels), expected)


@each_attack
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.double().numpy(),
        list,
        lambda x: list(x.numpy()),
        lambda x: [TF.to_pil_image((image * 255).round().byte()) for image in x],
        lambda x: x + 2e-7 * (x == 1),
        lambda x: x.flip(1).numpy()[:, ::-1],
        lambda x: [TF.to_pil_image((image * 255).round().byte()).quantize() for image in x],
        lambda x: [TF.to_pil_image((image * 255).round().byte()).convert("RGBA") for image in x],
    ],
    ids=["array", "tensors", "arrays", "Pillow", "white above 1", "flipped from BGR", "palette", "RGBA"],
)
def test_images_in_any_form(attack, form):
    assert torch.equal(attack(NET, form(IMAGES), list(LABELS.numpy())), attack(NET, IMAGES, LABELS))


@each_attack
@pytest.mark.parametrize(("model", "cause"), HOPELESS.values(), ids=list(HOPELESS))
def test_a_model_that_cannot_be_attacked_never_looks_robust(attack, model, cause):
    with pytest.raises(ValueError, match=cause):
        attack(model, IMAGES, LABELS)


def has_colour(images):
    return (images != images[:, :1]).any((1, 2, 3), keepdim=True)


@each_attack
@pytest.mark.parametrize(
    ("front", "cause"),
    [
        (lambda x: x + 0.01 * (x - x.roll(1, 1)).square().sum(1, keepdim=True).sqrt(), "gradient is NaN"),
        (lambda x: x * has_colour(x) / has_colour(x), "NaN"),
        (lambda x: x * has_colour(x), "gradient is zero"),
    ],
    ids=["a NaN gradient", "NaN logits", "no gradient"],
)
def test_one_grey_image_that_cannot_be_attacked_never_looks_robust(attack, front, cause):
    images = IMAGES.repeat(2, 1, 1, 1)
    images[1] = images[1, :1].clone()  # the trial passes it over
    with pytest.raises(ValueError, match=cause):
        attack(lambda x: NET(front(x)), images, NET(front(images)).argmax(1))


@each_attack
@pytest.mark.parametrize("form", [lambda y: y.numpy()[:, None], lambda y: y.flip(0).numpy()[::-1], torch.Tensor.double])
def test_labels_in_any_form(attack, form):
    assert torch.equal(attack(NET, IMAGES, form(LABELS)), attack(NET, IMAGES, LABELS))


class Adapter(nn.Module):
    """It merges its weight in eval(), as LoRA layers do, and counts images in either mode, as observers do."""

    def __init__(self):
        super().__init__()
        self.gain = 0.5
        self.register_buffer("seen", torch.zeros(()))

    def train(self, mode=True):
        self.gain = 0.5 if mode else 1
        return super().train(mode)

    def forward(self, x):
        self.seen += len(x)
        return self.gain * x


@each_attack
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_a_model_is_used_as_after_its_own_eval_and_left_as_it_was(attack, wrap):
    model = nn.Sequential(Adapter(), Adapter().eval(), NET)
    assert torch.equal(attack(wrap(model), IMAGES, LABELS), attack(NET, IMAGES, LABELS))
    assert [(part.training, part.gain, part.seen) for part in model[:2]] == [(True, 0.5, 0), (False, 1, 0)]


@each_attack
@pytest.mark.parametrize("images", ["photo.png", [IMAGES[0], IMAGES[1, :2]], [], None])
def test_what_is_no_batch_of_images(attack, images):
    with pytest.raises(ValueError, match="images must"):
        attack(NET, images, LABELS)
