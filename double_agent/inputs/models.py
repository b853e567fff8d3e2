"""A timm model as the attacks need it: its evaluation crop, and its normalisation inside."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import timm
import torch
from PIL import Image
from timm.layers import Attention
from torch import Tensor, nn

from double_agent.inputs.checkpoint import Checkpoint
from double_agent.inputs.classes import IMAGENET_CLASSES
from double_agent.inputs.classifier import Classifier, finite_logits, watched
from double_agent.solution import Engine, InputError, Pointwise, first_line, use_pointwise

RESNET_18 = "resnet18.tv_in1k"
VIT_TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
FEWEST_WIDE_CLASSES = 10_000
FOREIGN = ".npz"  # a checkpoint in another library's layout, which timm converts


@contextmanager
def loading(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub and damaged files raise all sorts
        raise InputError(f"cannot load {spec}: {first_line(error)}") from error


def is_image_tower(config: dict[str, Any], classes: int) -> bool:
    """timm counts a CLIP tower's embedding as classes. Its own classifiers have 1,000 classes, or over 10,000."""
    with suppress(RuntimeError):  # a model from the hub may have a tag that timm does not know
        own = timm.models.get_pretrained_cfg(f"{config['architecture']}.{config.get('tag')}")
        return own is not None and own.num_classes == classes != IMAGENET_CLASSES and classes < FEWEST_WIDE_CLASSES
    return False


def read_settings(name: str, path: str, config: dict[str, Any]) -> tuple[int, dict[str, Any], dict[str, Any]]:
    """A checkpoint's number of classes, its preprocessing, and the options with which timm builds its model."""
    with torch.device("meta"):
        model = timm.create_model(name)
    checkpoint = Checkpoint(path, model)
    head = config.get("classifier")
    head = head[0] if isinstance(head, tuple | list) else head
    classes = len(checkpoint.weights.get(f"{head}.weight", range(config["num_classes"])))
    recorded = checkpoint.preprocessing()
    options = checkpoint.model_options() | {"num_classes": classes}
    if config.get("fixed_input_size") and "input_size" in recorded:
        options["img_size"] = recorded["input_size"][1:]
    return classes, recorded, options


@dataclass(frozen=True)
class Victim:
    """What is known of a model before it is built."""

    spec: str  # as the user gave it: NAME, or NAME=CHECKPOINT
    name: str
    architecture: str
    checkpoint: str
    source: str  # of the weights: that file, or their name on the hub
    config: dict[str, Any]
    classes: int
    options: dict[str, Any]  # for timm's create_model, from a checkpoint

    @classmethod
    def parse(cls, spec: str) -> Victim:
        name, _, checkpoint = spec.partition("=")
        name = timm.models.get_deprecated_models().get(name) or name
        try:
            config = timm.models.resolve_model_input_args(name)["pretrained_cfg"]
        except Exception as error:  # as in loading
            raise InputError(f"unknown model {name}: {first_line(error)}; timm.list_pretrained() has names") from error
        classes = config["num_classes"]
        recorded: dict[str, Any] = {}
        options: dict[str, Any] = {}
        if checkpoint and not checkpoint.endswith(FOREIGN):
            with loading(spec):
                classes, recorded, options = read_settings(name, checkpoint, config)
        if classes < 2:
            raise InputError(f"{spec} is no classifier: it has {classes} classes")
        if is_image_tower(config, classes):
            raise InputError(f"{spec} is no classifier: its {classes} outputs are an embedding, and no classes")
        with loading(spec):
            preprocessing = timm.data.resolve_data_config(recorded, pretrained_cfg=config)
        source = checkpoint or config.get("hf_hub_id") or name
        return cls(spec, name, config["architecture"], checkpoint, source, preprocessing, classes, options)

    def build(self) -> nn.Module:
        with loading(self.spec):
            if not self.checkpoint:
                return timm.create_model(self.name, pretrained=True)
            if self.checkpoint.endswith(FOREIGN):
                return timm.create_model(self.name, checkpoint_path=self.checkpoint)
            model = timm.create_model(self.name, **self.options)
            Checkpoint(self.checkpoint, model).load_into(model)
            return model

    @property
    def size(self) -> tuple[int, int]:
        return self.config["input_size"][1:]

    @cached_property
    def transform(self) -> Any:
        """timm's evaluation transform, up to its normalisation."""
        return timm.data.create_transform(**self.config, normalize=False)

    def crop(self, image: Image.Image) -> Tensor:
        """What the model sees of a photo: 8-bit values, in [0, 1]."""
        return self.transform(image) / 255

    def tokens(self, budget: int) -> int:
        """A larger input gets a budget scaled by its area."""
        return budget * max(1, round(self.size[0] * self.size[1] / 224**2))


def shared_classes(victims: Sequence[Victim]) -> int:
    if len({victim.classes for victim in victims}) > 1:
        counts = ", ".join(f"{victim.spec} has {victim.classes:,}" for victim in victims)
        raise InputError(f"the models must have the same classes, but {counts}")
    return victims[0].classes


class Network:
    """The loaded model, on images in [0, 1]."""

    def __init__(self, victim: Victim) -> None:
        model = victim.build()
        digest = hashlib.sha256(json.dumps(victim.config, sort_keys=True).encode())
        for tensor in model.state_dict().values():
            digest.update(tensor.contiguous().numpy().tobytes())
        self.digest = digest.hexdigest()  # of the weights and the preprocessing
        self.model: Any = model.eval().requires_grad_(False)
        self.mean, self.std = (torch.tensor(victim.config[key]).view(3, 1, 1) for key in ("mean", "std"))
        try:
            with torch.inference_mode(False), torch.enable_grad():
                self.slope = Classifier(self, torch.full((1, 3, *victim.size), 0.5), torch.tensor([0])).slope
        except ValueError as error:
            raise InputError(f"cannot attack {victim.spec}: {error}") from error

    def on(self, engine: Engine) -> Network:
        placed = copy.deepcopy(self)
        placed.model.to(engine.device, memory_format=torch.channels_last if engine.quick else torch.preserve_format)
        if engine.quick and engine.device.type == "cpu":
            use_pointwise(placed.model)
        placed.mean = self.mean.to(engine.device)
        placed.std = self.std.to(engine.device)
        return placed

    def __call__(self, images: Tensor) -> Tensor:
        return finite_logits(self.model((watched(images) - self.mean) / self.std))

    def head(self) -> Tensor | None:
        """The last layer's weights, a row for each class, if it is one linear layer."""
        layer = self.model.get_classifier()
        return layer.weight if isinstance(layer, nn.Linear) else None

    @cached_property
    def in_bfloat16(self) -> nn.Module:
        model = copy.deepcopy(self.model)
        for layer in model.modules():
            if isinstance(layer, Pointwise):
                layer.__class__ = nn.Linear  # type: ignore[assignment]  # its gain is in fp32 only
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(torch.bfloat16)  # once, and not by autocast in every pass
            if isinstance(layer, Attention) and self.mean.is_cpu:
                layer.fused_attn = False  # type: ignore[misc]  # plain products are quicker on a CPU
        return model

    def quick(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return finite_logits(self.in_bfloat16((watched(images) - self.mean) / self.std).float())
