"""Checkpoints as training scripts save them."""

import os
import shutil
from argparse import Namespace
from pathlib import Path

import numpy
import pytest
import timm
import torch

from double_agent.inputs.models import Network, Victim
from double_agent.solution import InputError

torch.manual_seed(0)
STATE, OTHER = (timm.create_model("test_resnet", num_classes=3).state_dict() for _ in range(2))


def prefixed(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="test_resnet"):
        torch.save(contents, tmp_path / "last.pth")
        return Victim.parse(f"{name}={tmp_path / 'last.pth'}")

    return save


FORMS = {
    "Lightning": {"state_dict": prefixed("net.") | {"loss.weight": torch.ones(3)}, "hyper_parameters": {"lr": 0.1}},
    "the tutorial": {"epoch": 3, "model_state_dict": STATE, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "parallel and compiled": {"net": prefixed("module._orig_mod.")},
    "a compiled part": {key.replace("layer1.", "layer1._orig_mod."): value for key, value in STATE.items()},
    "a moving average": {"state_dict": OTHER, "state_dict_ema": prefixed("module.")},
    "the same twice": prefixed("model.") | prefixed("attacker.model."),
    "other objects": {"model": STATE, "best": numpy.float64(0.9), "args": Namespace(data=Path("train"), mean=None)},
    "a metric's mean": {"model": STATE, "accuracy": {"mean": 0.9, "std": 0.01}},
    "no counts of batches": {key: value for key, value in STATE.items() if "batches" not in key},
}


@pytest.mark.parametrize("contents", FORMS.values(), ids=list(FORMS))
def test_the_weights_are_found(saved, contents):
    plain = saved(STATE)
    digest = Network(plain).digest
    victim = saved(contents)
    assert (victim.classes, victim.config, Network(victim).digest) == (3, plain.config, digest)


@pytest.mark.parametrize(
    "record",
    [
        {"args": Namespace(img_size=96, input_size=None, mean=[0.25], std=[0.5, 0.5, 0.5], interpolation="")},
        {"hyper_parameters": {"input_size": (3, 96, 96), "mean": (0.25,) * 3, "std": 0.5}},
        {"image_size": 96, "normalise": {"mean": torch.full((3, 1, 1), 0.25), "std": torch.full((3, 1, 1), 0.5)}},
    ],
)
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_recorded_size_and_normalisation_are_used(saved, record, name):
    model = timm.create_model(name, num_classes=3, **({"img_size": 96} if "vit" in name else {})).eval()
    victim = saved({"state_dict": model.state_dict()} | record, name)
    images = torch.rand(2, 3, 96, 96)
    assert victim.size == (96, 96) and torch.allclose(Network(victim)(images), model((images - 0.25) / 0.5), atol=1e-6)


def test_recorded_options_of_the_model_are_used(saved):
    model = timm.create_model("test_resnet", num_classes=3, global_pool="max", act_layer="silu").eval()
    args = Namespace(gp="max", model_kwargs={"act_layer": "silu"}, mean=[0], std=[1])
    images = torch.rand(2, 3, 64, 64)
    assert torch.equal(Network(saved({"state_dict": model.state_dict(), "args": args}))(images), model(images))


def test_buffers_that_timm_no_longer_saves_are_passed_over(saved):
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=3)
    victim = saved(model.state_dict() | dict(model.named_buffers()), "swin_tiny_patch4_window7_224")
    assert victim.build().head.fc.weight.equal(model.head.fc.weight)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            {key.replace("fc.", "fc.1."): value for key, value in STATE.items()},
            "lacks fc.bias, fc.weight; .* fc.1.bias",
        ),
        (STATE | {"bn1.bias": torch.ones(2)}, "another shape for bn1.bias"),
        ({"encoder": torch.ones(2)}, "holds encoder, where the model's state_dict.. has bn1.bias"),
        ({"student": STATE, "teacher": OTHER}, "several models, under student., teacher."),
        ({"model": STATE, "mean": numpy.ones(3)}, "mean is no plain number"),
        ({"model": STATE, "cfg": {"img_size": 96}, "img_size": 128}, "cfg.img_size, img_size differ"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_with_the_keys(saved, contents, message):
    with pytest.raises(InputError, match=message):
        Network(saved(contents))


def test_no_code_in_a_checkpoint_runs(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="makedirs, which is unsafe"):
        saved({"model": STATE, "hook": Payload()})
    Payload.__reduce__ = lambda _: (shutil.copy, (__file__, str(tmp_path / "ran")))
    assert saved({"model": STATE, "hook": Payload()}).classes == 3 and not (tmp_path / "ran").exists()
