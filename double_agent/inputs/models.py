"""A timm model as the attack needs it: its evaluation crop, and its normalisation inside."""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from double_agent.inputs.classifier import Classifier
from double_agent.solution import Engine, InputError, open_image


@dataclass(frozen=True)
class Victim:
    """What is known of a model before its weights are loaded."""

    spec: str  # as the user gave it: NAME, or NAME=CHECKPOINT
    name: str
    checkpoint: str
    config: dict[str, Any]

    @classmethod
    def parse(cls, spec: str) -> "Victim":
        name, _, checkpoint = spec.partition("=")
        try:
            config = timm.models.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise InputError(f"unknown model {name}: {error}") from error
        if config is None:
            raise InputError(f"unknown model {name}: timm.list_pretrained() has the names")
        if config.num_classes != 1000:
            raise InputError(f"{name} has {config.num_classes:,} classes, not ImageNet's 1,000")
        return cls(spec, name, checkpoint, timm.data.resolve_data_config(pretrained_cfg=config.to_dict()))

    @property
    def size(self) -> tuple[int, int]:
        return self.config["input_size"][1:]

    @property
    def architecture(self) -> str:
        return self.name.split(".")[0]

    def tokens(self, budget: int) -> int:
        """A larger input gets a budget scaled by its area."""
        return budget * max(1, round(self.size[0] * self.size[1] / 224**2))

    def crop(self, path: Path) -> Tensor:
        """The 8-bit crop that timm's evaluation transform gives."""
        with open_image(path) as image:
            return timm.data.create_transform(**self.config, normalize=False)(image.convert("RGB"))

    def paper_step(self) -> Tensor:
        """The authors' 0.1 in normalised units, or 0.2 for ResNet-101, in pixel units."""
        return torch.tensor(self.config["std"]) * (0.2 if self.architecture.startswith("resnet101") else 0.1)


class Network:
    """The loaded model, on images in [0, 1]."""

    def __init__(self, victim: Victim) -> None:
        try:
            model = timm.create_model(victim.name, pretrained=not victim.checkpoint, checkpoint_path=victim.checkpoint)
        except Exception as error:  # the hub and damaged files raise all sorts
            raise InputError(
                f"cannot load {victim.spec}: {' '.join(str(error).split())[:300] or 'no such file'}"
            ) from error
        digest = hashlib.sha256()
        for tensor in model.state_dict().values():
            digest.update(tensor.contiguous().numpy().tobytes())
        self.digest = digest.hexdigest()
        self.model = model.eval().requires_grad_(False)
        self.mean, self.std = (torch.tensor(victim.config[key]).view(3, 1, 1) for key in ("mean", "std"))
        try:
            with torch.inference_mode(False), torch.enable_grad():
                Classifier(self, torch.full((1, 3, *victim.size), 0.5))
        except ValueError as error:
            raise InputError(f"cannot attack {victim.spec}: {error}") from error

    def on(self, engine: Engine) -> "Network":
        placed = copy.deepcopy(self)
        placed.model.to(engine.device, memory_format=torch.channels_last if engine.quick else torch.preserve_format)  # type: ignore[call-overload]
        placed.mean, placed.std = self.mean.to(engine.device), self.std.to(engine.device)
        return placed

    def __call__(self, images: Tensor) -> Tensor:
        return self.model((images - self.mean) / self.std)

    def quick(self, images: Tensor) -> Tensor:
        """In bfloat16."""
        with torch.autocast(images.device.type, torch.bfloat16):
            return self(images).float()
