"""Double Agent Dilemma (IOAI 2026): the smallest perturbations that make two classifiers disagree.

    python solution.py data/lbB out.zip

For each photo, type A fools ViT-Tiny and leaves ResNet-18 right; type B does the opposite.
On two CPU cores and 100 photos, `--effort fast` beats the published DDN recipe's norm in a sixtieth of
its time, and the default is 16% smaller in 600 s (docs/benchmarks.md). It has not yet run on a GPU.

The first half of this file is the method, and reads without the second: the settings, the grader's
view, the problem, the judges, the search and DDN. The second half runs it: messages and files, photos,
models, devices, saved work, the schedule, the zip and main.
"""

import time

LAUNCHED = time.monotonic()  # before the slow imports, which count against the time limit

import argparse
import copy
import hashlib
import inspect
import io
import json
import math
import os
import re
import select
import signal
import sys
import tarfile
import threading
import traceback
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from itertools import accumulate, chain, count, islice, product, repeat
from pathlib import Path
from statistics import median
from types import CodeType
from typing import Any, NamedTuple, Protocol, Self, TextIO, TypeVar

import filelock
import huggingface_hub
import timm
import torch
import torch.nn.functional as F
import torchvision
import torchvision.transforms.functional as TF
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

# %% Settings
# The search runs in rounds, and a Plan says all that a round does. To tune it, change this section.
# Margins are in logits. A model's *lead* is its true-class logit less its best other logit.
# A *pass* is one model's forward and backward on one image.


class Heat(NamedTuple):
    """Every start that is still in the race walks for some steps."""

    steps: int
    shrink: float  # of the first step. Large shrinks explore, and small ones settle
    survivors: int = 1  # how many of the best go on
    exact: bool = False  # in fp32, which takes twice the time and finds the last half percent


class Plan(NamedTuple):
    name: str
    slack: float  # how far an answer may overshoot the margin that it needs. Less is smaller, and slower to land
    rivals: int = 0  # wrong classes to rank by their distance
    racers: int = 0  # how many of the nearest get a start
    sinks: range = range(0)  # which of the ViT's likeliest attention sinks to probe
    probe_steps: int = 9
    blocks: range = range(0)  # the blocks whose attention the probes draw
    ddn_steps: int = 0  # DDN's steps, if its result is a start
    heats: tuple[Heat, ...] = ()
    worth: float = 1  # the gain to expect for its time, beside other plans'


RUSH = Plan("rush", slack=6, rivals=1, racers=1)  # when even the first round would miss the deadline
RESCUE = Plan("rescue", slack=0.2, ddn_steps=100)  # where the search did not land
BLOCK_CHOICES = (range(12), range(7, 12), range(11, 12), range(2, 7))  # each finds sinks that the others miss
SINKS_A_ROUND = 6
WIDENINGS = 3  # how many times `best` may go through its wide rounds, each time with new starts and a longer finish


def vit_rounds() -> Iterator[Plan]:
    """The ViT is smooth, but has many basins: its time goes to starts."""
    heats: tuple[Heat, ...] = (Heat(steps=1, shrink=0.5), Heat(steps=3, shrink=0.4))
    yield Plan("fast", slack=0.2, rivals=4, racers=2, heats=heats)
    heats = (Heat(3, 0.4), Heat(12, 0.55))
    yield Plan("normal", slack=0.02, sinks=range(1), probe_steps=7, blocks=range(7, 12), heats=heats, worth=10)
    for width in range(1, WIDENINGS + 1):
        sinks = range(SINKS_A_ROUND * (width - 1), SINKS_A_ROUND * width)
        heats = (Heat(3, 0.4, survivors=2), Heat(7, 0.45), Heat(10 * width, 0.5), Heat(6, 0.2, exact=True))
        wide = Plan("wide", slack=0.01, rivals=8, racers=1, sinks=sinks, heats=heats)
        for number, blocks in enumerate(BLOCK_CHOICES):
            yield wide._replace(name=f"sinks {width}.{number}", blocks=blocks, worth=1 / width**2 / (1 + number))


def resnet_rounds() -> Iterator[Plan]:
    """ResNet-18 has one basin for each rival, and a rough floor: its time goes to rivals and long walks."""
    heats: tuple[Heat, ...] = (Heat(steps=3, shrink=0.7),)
    yield Plan("fast", slack=0.18, rivals=5, racers=1, heats=heats)
    heats = (Heat(8, 0.9), Heat(3, 0.3, exact=True))
    yield Plan("normal", slack=0.04, heats=heats, worth=10)
    for width in range(1, WIDENINGS + 1):
        heats = (Heat(3, 0.7, survivors=2), Heat(5, 0.6), Heat(12, 0.8), Heat(6, 0.25, exact=True))
        for number in (2 * width - 1, 2 * width):
            yield Plan(
                f"rivals {number}", slack=0.012, rivals=12 * number, racers=4, heats=heats, worth=1.5 / number**2
            )
        heats = (Heat(32 * width, 0.7), Heat(20 * width, 0.18, exact=True))
        yield Plan(f"finish {width}", slack=0.008, heats=heats, worth=0.2 / width**2)


ROUNDS = {"a": tuple(vit_rounds()), "b": tuple(resnet_rounds())}
EFFORTS = {"fast": 1, "normal": 2, "best": None}  # how many of those rounds each has
PATIENCE = 4  # rounds in a row with no gain, after which an answer is left as it is
LEAST_GAIN = 0.002  # the share of its norm that a round must save, to count as a gain

PROBE_REACH = 1.05  # the radius of a probe's sphere, over the best norm so far
PULL_SHARE = 1 / 3  # of a probe's steps: those that draw attention to its token. The others raise the wrong classes
PROBES_A_START = 4  # only the best of the probes walk
PULL_MIX = 0.25  # the wrong classes' weight beside the attention, while pulling
LONG_STRIDE = 0.7  # a probe's step, over that radius
SHORT_STRIDE = 0.35  # for as many steps at the end as it pulled at the start

NEWTON_STEPS = 2  # to project inside the box of valid pixels

LANDINGS = 12  # tries to satisfy the judges
LANDING_SHRINK = 0.05  # lets a landing step come back from an overshoot
BOLDER = 1.5  # each try has this much more slack than the one before
NEAR = 0.2  # the kept model is guarded once its margin falls below this
CLEAR = 100.0  # stands for a margin that is of no concern

DDN_STEPS = 100
DDN_MARGIN = 0.2
DDN_RADIUS = 0.5
DDN_GROWTH = 1.05
HURRIED_GROWTH = 1.3  # not in the published recipe: for a rescue or a shortened run, until a row first succeeds


# %% The grader's view
# The grader adds the perturbation, resizes the photo to 256 and crops it to 224. Resizing and cropping
# are linear: one small matrix for each axis. Most of a photo's border never reaches the models, so the
# search works on the visible window alone.

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
RESIZE = 256
CROP = 224
CELL_SIDE = 512  # for each time that this fits into a photo's short side, a cell is one pixel wider
PAD_TO = 16  # kernels are built, and cached, shape by shape, so windows are padded to a multiple of this


def contest_score(successes: int, photos: int, mean_norm: float) -> float:
    """The score from 0 to 100."""
    penalty_factor = 1.5 - 1 / (1 + math.exp(-50_000 * mean_norm))
    return 100 * successes / (2 * photos) * penalty_factor


def from_levels(levels: Tensor, top: int = 255) -> Tensor:
    """Grey levels as values in [0, 1]. CUDA divides by a plain number inexactly, so the divisor is a tensor."""
    return levels / levels.new_full((), top, dtype=torch.float32)


def preprocess(images: Iterable[Tensor]) -> Tensor:
    """The grader's own pipeline, after its clamp. The images may differ in size."""
    crops = [TF.center_crop(TF.resize(image, [RESIZE], antialias=True), [CROP]) for image in images]
    return TF.normalize(torch.stack(crops), MEAN, STD)


def axis_matrix(size: int, short: int) -> tuple[Tensor, slice]:
    """The 224 triangle filters of one axis's resize and crop, and the pixels that they touch."""
    resized = int(RESIZE * size / short)
    scale = size / resized
    offset = round((resized - CROP) / 2)
    centres = (torch.arange(CROP, dtype=torch.float64) + offset + 0.5) * scale
    distances = (torch.arange(size) + 0.5 - centres[:, None]).abs()
    matrix = (1 - distances / max(scale, 1)).relu()
    seen = matrix.any(0).nonzero()
    return F.normalize(matrix, p=1).float(), slice(int(seen[0]), int(seen[-1]) + 1)


def cell_side(shape: Sequence[int]) -> int:
    return max(1, min(shape[1:]) // CELL_SIDE)


class Window:
    """The visible part of a photo, as a grid of square cells. In all but large photos a cell is one pixel.

    A cell's value is its pixels' value times its side, so that a grid has the norm of its perturbation.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.photo_shape = shape
        self.cell = cell_side(shape)
        self.rows, self.row_span = self.axis(shape[1])
        self.cols, self.col_span = self.axis(shape[2])
        self.height = self.rows.shape[1]
        self.width = self.cols.shape[1]

    def axis(self, size: int) -> tuple[Tensor, slice]:
        matrix, seen = axis_matrix(size, min(self.photo_shape[1:]))
        cells = math.ceil((seen.stop - seen.start) / self.cell)
        span = slice(seen.start, seen.start + cells * self.cell)
        return matrix[:, span].unflatten(1, (cells, self.cell)).sum(2) / math.sqrt(self.cell), span

    def cells(self, image: Tensor) -> Tensor:
        """A view of the image: 3 x height x cell x width x cell."""
        return image[:, self.row_span, self.col_span].view(3, self.height, self.cell, self.width, self.cell)

    def box(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """How far each cell may fall and rise before one of its pixels leaves [0, 1]."""
        darkest = from_levels(self.cells(pixels).amin(2).amin(3))
        brightest = from_levels(self.cells(pixels).amax(2).amax(3))
        return -darkest * self.cell, (1 - brightest) * self.cell

    def add(self, grid: Tensor, image: Tensor) -> Tensor:
        """Add a grid to a whole image in place, since a copy of a large photo is costly."""
        self.cells(image).add_(grid[:, : self.height, None, : self.width, None] / self.cell)
        return image


class Batch:
    """Photos of any sizes. Their windows are padded to one size, and a perturbation, `delta`, is a flat row."""

    def __init__(self, photos: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self.windows = [Window(pixels.shape) for pixels in photos]
        self.height = PAD_TO * math.ceil(max(window.height for window in self.windows) / PAD_TO)
        self.width = PAD_TO * math.ceil(max(window.width for window in self.windows) / PAD_TO)
        self.rows = torch.stack([F.pad(w.rows, (0, self.height - w.height)) for w in self.windows]).to(device, dtype)
        self.cols = torch.stack([F.pad(w.cols, (0, self.width - w.width)) for w in self.windows]).to(device, dtype)
        joined = torch.cat([pixels.flatten() for pixels in photos]).to(device)  # one transfer serves them all
        parts = joined.split([pixels.numel() for pixels in photos])
        self.photos = [part.view(pixels.shape) for part, pixels in zip(parts, photos, strict=True)]
        self.clean = preprocess(map(from_levels, self.photos))
        self.std = self.clean.new_tensor(STD).view(3, 1, 1)

    def flatten(self, grid: Tensor) -> Tensor:
        return F.pad(grid, (0, self.width - grid.shape[2], 0, self.height - grid.shape[1])).flatten()

    def unflatten(self, delta: Tensor, photo: int) -> Tensor:
        window = self.windows[photo]
        return delta.view(3, self.height, self.width)[:, : window.height, : window.width]

    def box(self) -> tuple[Tensor, Tensor]:
        """The bounds on delta, which hold the padding at 0."""
        boxes = [window.box(pixels) for window, pixels in zip(self.windows, self.photos, strict=True)]
        low = torch.stack([self.flatten(low) for low, _ in boxes])
        high = torch.stack([self.flatten(high) for _, high in boxes])
        return low, high

    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        """Only the change goes through the matrices, so low precision errs by a share of delta, not of the photo."""
        grids = delta.to(self.rows.dtype).view(-1, 3, self.height, self.width)
        change = self.rows[ids, None] @ grids @ self.cols[ids, None].mT
        return self.clean[ids] + change / self.std

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        """What the grader's models would see, to the last bit."""

        def perturbed(row: Tensor, photo: int) -> Tensor:
            return self.windows[photo].add(self.unflatten(row, photo), from_levels(self.photos[photo])).clamp_(0, 1)

        return preprocess(map(perturbed, delta, ids.tolist()))


# %% The problem
# The search knows nothing of the contest: only two classifiers and a box of allowed values. Every
# tensor has a row for each photo. A *margin* is good when positive: for the kept model it is the lead,
# and for the fooled model minus the lead.

Model = Callable[[Tensor], Tensor]
ANY = -1  # as a rival: whichever wrong class leads
FORWARD_PASS = 0.5  # what a judge's look counts for, in passes
SHORT_PASS = 0.125  # and a backward pass that stops at the features
ALMOST_ONE = 0.99999
TINY = 1e-12  # keeps a zero gradient from dividing by zero


class Output(NamedTuple):
    logits: Tensor
    features: Tensor  # a late layer, through which all that reaches the logits must pass
    attention: Tensor | None = None  # rows x blocks x patches: how much the class token attends to each


class Judge(NamedTuple):
    model: Model
    doubt: float  # the most that the arithmetics not yet asked could move a margin


class Agent(NamedTuple):
    """One classifier: a quick form to search with, and judges to say what really succeeds."""

    quick: Callable[[Tensor], Output]
    exact: Callable[[Tensor], Output]  # the same in full precision
    judges: Sequence[Judge]
    head: Tensor | None = None  # the last layer's weights, a row for each class
    confirm: Sequence[Judge] = ()  # too slow for any but the answers that have passed all the other judges


class OutOfTime(Exception):
    pass


@dataclass
class Clock:
    deadline: float = math.inf
    interrupted: bool = False
    passes: float = 0

    def left(self) -> float:
        return 0 if self.interrupted else self.deadline - time.monotonic()

    def note(self) -> str:
        """For a line of progress."""
        return f", at most {max(0, self.left()):.0f} s left" if self.left() < math.inf else ""

    def spend(self, passes: float) -> None:
        if self.left() <= 0:
            raise OutOfTime
        self.passes += passes


class View(Protocol):
    """What the search needs of its images, as a Batch gives it."""

    def box(self) -> tuple[Tensor, Tensor]: ...
    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor: ...
    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Problem:
    """Fool one classifier and keep the other right, with low <= delta <= high."""

    fool: Agent
    keep: Agent
    view: View
    ids: Tensor  # each row's image in the view
    labels: Tensor
    low: Tensor
    high: Tensor
    guarded: Tensor  # The kept model rarely binds, so only these rows pay for its gradient
    clock: Clock
    exact: bool = False  # whether passes use the models' exact forms

    def __getitem__(self, rows: Tensor) -> Self:
        columns = {name: getattr(self, name)[rows] for name in ("ids", "labels", "low", "high", "guarded")}
        return replace(self, **columns)

    def run(self, agent: Agent, delta: Tensor) -> Output:
        self.clock.spend(len(delta))
        form = agent.exact if self.exact else agent.quick
        return form(self.view.quick_view(delta, self.ids))

    def kept_lead(self, delta: Tensor) -> Tensor:
        leads = delta.new_full(self.labels.shape, CLEAR)
        rows = indices(self.guarded)
        if len(rows):
            leads[rows] = lead(self[rows].run(self.keep, delta[rows]).logits, self.labels[rows])
        return leads


def pose(fool: Agent, keep: Agent, view: View, labels: Tensor, clock: Clock) -> Problem:
    ids = torch.arange(len(labels), device=labels.device)
    low, high = view.box()
    return Problem(fool, keep, view, ids, labels, low, high, torch.zeros_like(ids, dtype=torch.bool), clock)


def indices(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def pick(values: Tensor, columns: Tensor) -> Tensor:
    """One column from each row."""
    return values[torch.arange(len(values), device=values.device), columns]


def wrong_logits(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -math.inf)


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    return pick(logits, labels) - wrong_logits(logits, labels).amax(1)


def soft_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """A smooth stand-in for minus the lead, in which every wrong class has a say."""
    return wrong_logits(logits, labels).logsumexp(1) - pick(logits, labels)


def gradient(values: Tensor, leaf: Tensor, retain: bool = False) -> Tensor:
    """Rows do not mix, so the gradient of the sum holds each row's own."""
    return torch.autograd.grad(values.sum(), leaf, retain_graph=retain)[0].nan_to_num(0, 0, 0)


# %% The judges
# A GPU grader runs convolutions in TF32, which keeps 10 bits of each number. We cannot know which of
# its kernels round and which truncate, so an answer must hold in every mix. The judges try the mixes
# that do most harm, and leave a margin, their doubt, for the rest.

QUICK_DOUBT = 0.6  # of bfloat16 and TF32 together
GRADER_DOUBT = 0.001  # of the grader's own call, which confirms every answer on a GPU
# (the first convolution's arithmetic, the other convolutions', the doubt that remains), in the order of asking
RESNET_JUDGES = (("fp32", "fp32", 0.3), ("rounded", "truncated", 0.06), ("truncated", "truncated", 0.035))
VIT_JUDGES = (("fp32", "fp32", 0.12), ("truncated", "fp32", 0.015), ("rounded", "fp32", 0.002))  # it has one only
TF32_LAST_BIT = 1 << 13  # of the 23 in an fp32 mantissa


def to_tf32(values: Tensor, mode: str) -> Tensor:
    bits = values.view(torch.int32)
    if mode == "rounded":
        bits = bits + TF32_LAST_BIT // 2
    return (bits & -TF32_LAST_BIT).view(torch.float32)


def imitate_tf32(model: nn.Module, modes: Iterable[str]) -> nn.Module:
    """A copy whose convolutions, in order, are "fp32", "rounded" or "truncated". It shares the other weights."""
    model = copy.deepcopy(model, memo={id(weight): weight for weight in model.parameters()})
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for layer, mode in zip(convolutions, modes, strict=False):
        if mode != "fp32":
            layer.weight = nn.Parameter(to_tf32(layer.weight.data, mode), requires_grad=False)
            layer.register_forward_pre_hook(lambda _, inputs, mode=mode: to_tf32(inputs[0], mode))
    return model


def ask(problem: Problem, judges: Sequence[Judge], sign: int, inputs: Tensor, rows: Tensor) -> Tensor:
    """These rows' worst margins, less the last judge's doubt. A row that is beyond doubt skips the later judges."""
    worst = inputs.new_full(problem.labels.shape, CLEAR)
    for model, doubt in judges:
        if len(rows):
            problem.clock.passes += FORWARD_PASS * len(rows)
            margins = sign * lead(model(inputs[rows]), problem.labels[rows])
            worst[rows] = worst[rows].minimum(margins.nan_to_num(-CLEAR))
            rows = rows[worst[rows].abs() < doubt]
    return worst - judges[-1].doubt if judges else worst


@torch.no_grad()
def judge(problem: Problem, delta: Tensor) -> Tensor:
    """Rows x 2: the margin to spare in the fooled model and in the kept one. An answer needs both to be 0 or more."""
    inputs = problem.view.true_view(delta, problem.ids)
    rows = torch.arange(len(delta), device=delta.device)
    fooled = ask(problem, problem.fool.judges, -1, inputs, rows)
    kept = ask(problem, problem.keep.judges, +1, inputs, rows)
    passed = indices((fooled >= 0) & (kept >= 0))
    fooled = fooled.minimum(ask(problem, problem.fool.confirm, -1, inputs, passed))
    kept = kept.minimum(ask(problem, problem.keep.confirm, +1, inputs, passed))
    return torch.stack([fooled, kept], 1)


# %% The quick models
# Nearly all the time goes into the two models' passes. These forms give the same logits sooner, in
# bfloat16 where the hardware has it, and show the search a late layer and the ViT's attention.

VIT_LATE_BLOCK = 6  # `rank` stops its backward passes here. Any later, and it ranks worse
LAST_TOKENS = 2  # in the ViT's last block. One would do, but for its backward pass a GPU would need a C compiler


def quick_resnet(resnet: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Output]:
    """Batch norm folded away. The stem stays in fp32: in bfloat16, max pooling picks among false ties."""
    net: Any = copy.deepcopy(resnet)
    for parent in list(net.modules()):
        for conv, norm in (("conv1", "bn1"), ("conv2", "bn2"), ("0", "1")):
            if isinstance(getattr(parent, norm, None), nn.BatchNorm2d):
                setattr(parent, conv, nn.utils.fuse_conv_bn_eval(getattr(parent, conv), getattr(parent, norm)))
                setattr(parent, norm, nn.Identity())
    early = nn.Sequential(net.layer1, net.layer2, net.layer3).to(dtype)
    late = net.layer4.to(dtype)
    # The 7 x 7 stride-2 stem is a 4 x 4 convolution on 2 x 2 blocks, whose backward pass is far quicker.
    stem = F.pixel_unshuffle(F.pad(net.conv1.weight, (1, 0, 1, 0)), 2)

    def forward(x: Tensor) -> Output:
        x = F.pixel_unshuffle(F.pad(x, (4, 2, 4, 2)), 2).contiguous(memory_format=torch.channels_last)
        x = net.maxpool(F.conv2d(x, stem, net.conv1.bias)).relu()
        features = early(x.to(dtype))
        return Output(net.fc(late(features).float().mean((2, 3))), features)

    return forward


def quick_vit(vit: Any, dtype: torch.dtype) -> Callable[[Tensor], Output]:
    """Plain matrix products, which at 197 tokens beat the CPU's fused attention and strided convolution."""
    blocks = copy.deepcopy(vit.blocks).to(dtype)
    embed = vit.patch_embed.proj

    def forward(x: Tensor) -> Output:
        patches = x.reshape(-1, 3, 14, 16, 14, 16).permute(0, 2, 4, 1, 3, 5).reshape(-1, 196, 768)
        tokens = F.linear(patches, embed.weight.flatten(1), embed.bias)  # in fp32, which halves the quick form's error
        x = (torch.cat([vit.cls_token.expand(len(x), 1, -1), tokens], 1) + vit.pos_embed).to(dtype)
        attention = []
        for number, block in enumerate(blocks):
            if number == VIT_LATE_BLOCK:
                features = x
            query, key, value = block.attn.qkv(block.norm1(x)).unflatten(2, (3, 3, 64)).permute(2, 0, 3, 1, 4)
            if block is blocks[-1]:  # only the class token reaches the head
                x = x[:, :LAST_TOKENS]
                query = query[:, :, :LAST_TOKENS]
            weights = (block.attn.scale * query @ key.mT).softmax(-1)
            attention.append(weights[:, :, 0, 1:])
            x = x + block.attn.proj((weights @ value).transpose(1, 2).flatten(2))
            x = x + block.mlp(block.norm2(x))
        return Output(vit.head(vit.norm(x[:, 0].float())), features, torch.stack(attention, 1).sum(2))

    return forward


class Pointwise(nn.Linear):
    """A linear layer as a 1 x 1 convolution. The idle dilation sends it to oneDNN, which on AMD's CPUs beats MKL."""

    def forward(self, x: Tensor) -> Tensor:
        image = x.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        result = F.conv2d(image, self.weight[:, :, None, None], self.bias, dilation=2)
        return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def use_pointwise(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Pointwise


# %% The search
# A round has three stages. `rank` and `probe` propose starts. `walk` moves each along the decision
# boundary towards the photo, and the best go on. `land` puts the winner just past the boundary, as the
# judges see it. `search_round`, at the end, puts them together.


class Answer(NamedTuple):
    """The best perturbation so far for one photo and type, and what has been tried."""

    delta: Tensor | None = None
    norm: float = math.inf
    guarded: bool = False  # the kept model is near its own boundary
    raced: tuple[int, ...] = ()  # the rivals that have had a start


class Start(NamedTuple):
    delta: Tensor
    rivals: Tensor  # the wrong class that each row heads for
    cost: Tensor  # the lower, the more promising


class Planes(NamedTuple):
    """The margins near `origin`, taken as linear: margins + normals @ (delta - origin)."""

    origin: Tensor
    margins: Tensor  # rows x planes: the fooled model's, and the kept one's if any row is guarded
    normals: Tensor  # rows x planes x values


def linearise(problem: Problem, delta: Tensor, rivals: Tensor) -> tuple[Planes, Tensor]:
    """One pass. Also gives the rivals, with ANY settled."""
    leaf = delta.detach().requires_grad_()
    logits = problem.run(problem.fool, leaf).logits
    rivals = torch.where(rivals == ANY, wrong_logits(logits, problem.labels).argmax(1), rivals)
    margins = [pick(logits, rivals) - pick(logits, problem.labels)]
    if problem.guarded.any():
        margins.append(problem.kept_lead(leaf))
    normals = [gradient(margin, leaf) for margin in margins]
    return Planes(delta, torch.stack(margins, 1).detach(), torch.stack(normals, 1)), rivals


def least_weights(slopes: Tensor, needed: Tensor) -> Tensor:
    """The least weights >= 0 with slopes @ weights >= needed, for one plane or two."""
    own = slopes.diagonal(dim1=1, dim2=2) + TINY
    if needed.shape[1] == 1:
        return (needed / own).relu()
    cross = ALMOST_ONE * slopes[:, 0, 1]  # opposed planes have no solution, but must not give an infinite one
    determinant = own.prod(1) - cross**2
    second_if_both_bind = ((own[:, 0] * needed[:, 1] - cross * needed[:, 0]) / determinant).relu()
    first = ((needed[:, 0] - cross * second_if_both_bind) / own[:, 0]).relu()
    second = ((needed[:, 1] - cross * first) / own[:, 1]).relu()
    return torch.stack([first, second], 1)


def project(problem: Problem, target: Tensor, planes: Planes, aim: float) -> Tensor:
    """The point in the box that is nearest to `target`, with every margin at `aim` or more.

    It is the target plus some weight of each normal, clamped to the box. Newton's method finds the weights.
    """
    weights = torch.zeros_like(planes.margins)
    free = target
    for _ in range(NEWTON_STEPS):
        point = free.clamp(problem.low, problem.high)
        change = planes.normals @ (point - planes.origin)[:, None].mT
        shortfall = aim - planes.margins - change.squeeze(2)
        movable = torch.eq(point, free, out=torch.empty_like(point))  # a clamped value does not follow the weights
        slopes = (planes.normals * movable[:, None]) @ planes.normals.mT
        gained = (slopes * weights[:, None]).sum(2)
        weights = least_weights(slopes, shortfall.nan_to_num(0, 0, 0) + gained)
        free = target
        for normal, weight in zip(planes.normals.unbind(1), weights.unbind(1), strict=True):
            free = free.addcmul(normal, weight[:, None])
    return free.clamp(problem.low, problem.high)


def rank(problem: Problem, plan: Plan, raced: Sequence[Sequence[int]]) -> list[Start]:
    """A start towards each of the nearest wrong classes that have not raced yet.

    The runner-up is often not the nearest. A class's distance is its gap over its gradient's norm, and
    the gradient at a late layer tells that nearly as well as the one at the pixels, at a fraction of the cost.
    """
    zero = torch.zeros_like(problem.low)
    leaf = zero.clone().requires_grad_()
    logits, features, _ = problem.run(problem.fool, leaf)
    if not logits.isfinite().all():
        raise ValueError("the model's logits are not finite")
    margins = logits - pick(logits, problem.labels)[:, None]
    handicap = torch.zeros(logits.shape)  # sends a class that has raced to the back
    for row, classes in zip(handicap, raced, strict=True):
        row[list(classes)] = CLEAR
    handicap = handicap.to(logits)

    # A first guess, with no backward pass: at the last layer, the gradient is a difference of two weight rows.
    nearness = margins.detach() - handicap
    if (head := problem.fool.head) is not None:
        nearness = nearness / (torch.cdist(head[problem.labels], head) + TINY)
    pool = wrong_logits(nearness, problem.labels).topk(min(plan.rivals, logits.shape[1] - 1)).indices

    # A short backward pass for each class in that pool.
    pool_margins = margins.gather(1, pool)
    problem.clock.spend(SHORT_PASS * pool.numel())
    late_slopes = torch.stack([gradient(margin, features, retain=True) for margin in pool_margins.T], 1)
    distances = -pool_margins.detach() / (late_slopes.flatten(2).float().norm(dim=2) + TINY)

    # For the nearest, the rest of that backward pass, and a jump to where the boundary seems to be.
    starts = []
    for place in (distances + handicap.gather(1, pool)).argsort(dim=1, stable=True).T[: plan.racers]:
        normal = gradient(features * pick(late_slopes, place), leaf, retain=True)
        planes = Planes(zero, pick(pool_margins.detach(), place)[:, None], normal[:, None])
        delta = project(problem, zero, planes, plan.slack / 2)
        starts.append(Start(delta, pick(pool, place), cost=pick(distances, place)))
    return starts


def attention_drawn(output: Output, blocks: range) -> Tensor:
    """Rows x patches. Unlike the attention itself, its log has a slope while the attention is still tiny."""
    assert output.attention is not None
    return output.attention[:, blocks.start : blocks.stop].float().clamp(min=TINY).log().mean(1)


def probe(problem: Problem, plan: Plan, radius: Tensor) -> list[Start]:
    """Starts that turn one token into the ViT's attention sink.

    On the way to such an answer the logits barely move, and then fall off a cliff, so `rank` cannot see it.
    But the attention can be climbed from the start. So try the tokens whose attention is easiest to raise.
    """
    inputs = problem.view.quick_view(torch.zeros_like(problem.low), problem.ids).requires_grad_()
    output = problem.fool.quick(inputs)
    if output.attention is None:  # without it, the climb alone may still find another basin
        return [climb(problem, plan, None, radius[:, None])]
    problem.clock.spend(len(inputs))
    slope = gradient(attention_drawn(output, plan.blocks), inputs)  # one backward pass ranks every token
    side = math.isqrt(output.attention.shape[2])
    ease = F.adaptive_avg_pool2d(slope.square().sum(1), side).flatten(1)
    tokens = ease.argsort(dim=1, descending=True)[:, plan.sinks.start : plan.sinks.stop]
    starts = [climb(problem, plan, token, radius[:, None]) for token in tokens.T]
    return best_of(starts, math.ceil(len(starts) / PROBES_A_START))


def climb(problem: Problem, plan: Plan, token: Tensor | None, radius: Tensor) -> Start:
    """On a growing sphere, draw the attention to the token. Then, on the full sphere, raise the wrong classes."""
    delta = torch.zeros_like(problem.low)
    pull_steps = math.ceil(PULL_SHARE * plan.probe_steps)
    for step in range(plan.probe_steps):
        leaf = delta.requires_grad_()
        output = problem.run(problem.fool, leaf)
        gain = soft_margin(output.logits, problem.labels)
        if step < pull_steps and token is not None:
            gain = pick(attention_drawn(output, plan.blocks), token) + PULL_MIX * gain
        reach = radius * min(1, (step + 1) / pull_steps)
        stride = LONG_STRIDE if step < plan.probe_steps - pull_steps else SHORT_STRIDE
        moved = leaf.detach() + stride * reach * F.normalize(gradient(gain, leaf))
        delta = (reach * F.normalize(moved)).clamp(problem.low, problem.high)
    return Start(delta, torch.full_like(problem.labels, ANY), lead(output.logits.detach(), problem.labels))


def walk(problem: Problem, start: Start, heat: Heat, aim: float) -> Start:
    """Each step shrinks delta towards 0, and projects it back onto the boundary.

    The cost is the norm at which the last pass saw the boundary.
    """
    delta, rivals, _ = start
    problem = replace(problem, exact=heat.exact)
    for step in range(heat.steps):
        shrink = heat.shrink * (1 - step / heat.steps)
        planes, rivals = linearise(problem, delta, rivals)
        delta = project(problem, (1 - shrink) * delta, planes, aim)
    distance = -planes.margins[:, 0] / (planes.normals[:, 0].norm(dim=1) + TINY)
    return Start(delta, rivals, cost=planes.origin.norm(dim=1) + distance)


def best_of(starts: Sequence[Start], number: int) -> list[Start]:
    """In each row, this number of starts of the lowest cost."""
    if len(starts) <= number:
        return list(starts)
    delta, rivals, cost = (torch.stack(column, 1) for column in zip(*starts, strict=True))
    places = cost.argsort(dim=1, stable=True).T[:number]
    return [Start(pick(delta, place), pick(rivals, place), pick(cost, place)) for place in places]


def land(problem: Problem, delta: Tensor, slack: float, tries: int = LANDINGS) -> list[Answer]:
    """Short steps on the judges' own margins, until they pass delta with no more than `slack` to spare."""
    best = torch.zeros_like(delta)
    norms = delta.new_full(problem.labels.shape, math.inf)
    guarded = problem.guarded.clone()
    rows = torch.arange(len(delta), device=delta.device)
    with suppress(OutOfTime):  # what has landed by then is kept
        for tries_left in reversed(range(tries)):
            margins = judge(problem, delta)
            spare = margins.amin(1)
            better = indices((spare >= 0) & (delta.norm(dim=1) < norms[rows]))
            best[rows[better]] = delta[better]
            norms[rows[better]] = delta[better].norm(dim=1)
            guarded[rows] |= margins[:, 1] < NEAR

            again = indices((spare < 0) | ((spare > slack) & (norms[rows] > 0)))
            if not len(again) or not tries_left:
                break
            problem = replace(problem, guarded=guarded[rows])[again]
            rows = rows[again]
            planes, _ = linearise(problem, delta[again], torch.full_like(rows, ANY))
            planes = planes._replace(margins=margins[again, : planes.margins.shape[1]])
            delta = project(problem, (1 - LANDING_SHRINK) * planes.origin, planes, slack / 2)
            slack *= BOLDER
    return list(map(Answer, best.cpu(), norms.tolist(), guarded.tolist()))


def stack_deltas(answers: Sequence[Answer], like: Tensor) -> Tensor:
    blank = torch.zeros(like.shape[1:])
    return torch.stack([blank if answer.delta is None else answer.delta for answer in answers]).to(like)


def search_round(problem: Problem, plan: Plan, answers: Sequence[Answer], more: Sequence[Start] = ()) -> list[Answer]:
    """For each row, the smaller of its answer so far and this round's. `more` has starts of your own."""
    zero = torch.zeros_like(problem.low)
    norms = zero.new_tensor([answer.norm for answer in answers])
    anyone = torch.full_like(problem.labels, ANY)
    problem = replace(problem, guarded=problem.guarded.new_tensor([answer.guarded for answer in answers]))

    racers = rank(problem, plan, [answer.raced for answer in answers]) if plan.racers else []
    starts = [*more, *racers]
    if plan.ddn_steps:
        starts.append(Start(rescue(problem, plan.ddn_steps), anyone, norms))
    if plan.sinks:
        starts += probe(problem, plan, PROBE_REACH * norms.nan_to_num(posinf=DDN_RADIUS))
    if not starts or norms.isfinite().any():  # the answer so far defends its place
        starts.append(Start(stack_deltas(answers, like=zero), anyone, norms))

    aim = problem.fool.judges[-1].doubt + plan.slack / 2
    for heat in plan.heats:
        starts = best_of([walk(problem, start, heat, aim) for start in starts], heat.survivors)
    landed = land(problem, starts[0].delta, plan.slack)

    found = [[old, new] for old, new in zip(answers, landed, strict=True)]
    if racers and len(rows := indices(racers[0].cost <= 0)):  # the photo may succeed as it is
        for row, untouched in zip(rows.tolist(), land(problem[rows], zero[rows], plan.slack, tries=1), strict=True):
            found[row].append(untouched)
    raced = [start.rivals.tolist() for start in racers]
    results = []
    for row, candidates in enumerate(found):
        best = min(candidates, key=lambda answer: answer.norm)  # with no success, the old answer and its None
        tried = answers[row].raced + tuple(rivals[row] for rivals in raced)
        results.append(Answer(best.delta, best.norm, landed[row].guarded, tried))
    return results


# %% DDN
# Decoupled Direction and Norm (Rony et al., 2019), as published for this contest. It is the yardstick,
# and it takes over where the search does not land.


def ddn(
    leads: Callable[[Tensor], tuple[Tensor, Tensor]],
    low: Tensor,
    high: Tensor,
    steps: int = DDN_STEPS,
    margin: float = DDN_MARGIN,
    radius: float = DDN_RADIUS,
    first_growth: float = DDN_GROWTH,
) -> Iterator[Tensor]:
    """After each step, each row's smallest success so far, or zeros. The caller says when to stop.

    `leads` maps delta to the fooled model's lead and the kept one's.
    """
    delta = torch.zeros_like(low)
    best = torch.zeros_like(low)
    radii = low.new_full((len(low), 1), radius)
    smallest = low.new_full((len(low), 1), math.inf)
    for step in count():
        leaf = delta.detach().requires_grad_()
        fooled, kept = leads(leaf)
        success = ((kept > margin) & (fooled < -margin))[:, None]
        norm = delta.norm(dim=1, keepdim=True)
        better = success & (norm < smallest)
        best = torch.where(better, delta, best)
        smallest = torch.where(better, norm, smallest)
        yield best

        loss = (fooled + margin).relu() + (margin - kept).relu()
        alpha = 0.05 + 0.225 * (1 + math.cos(math.pi * step / steps))
        delta = delta - alpha * radii * F.normalize(gradient(loss, leaf))
        growth = torch.where(smallest.isinf(), first_growth, DDN_GROWTH)
        radii = radii * torch.where(success, 2 - DDN_GROWTH, growth)
        delta = (radii * F.normalize(delta)).clamp(low, high)


def rescue(problem: Problem, steps: int) -> Tensor:
    """DDN on the search's own problem, for as many of its steps as there is time for."""
    problem = replace(problem, exact=True)

    def leads(delta: Tensor) -> tuple[Tensor, Tensor]:
        return lead(problem.run(problem.fool, delta).logits, problem.labels), problem.kept_lead(delta)

    best = torch.zeros_like(problem.low)
    run = ddn(leads, problem.low, problem.high, steps, first_growth=HURRIED_GROWTH)
    with suppress(OutOfTime):
        for _ in range(steps):
            best = next(run)
    return best


# %% Messages and files
# Here the second half begins: nothing below changes what the search finds.
# The log serves the result, so no fault in it may stop a run. A file appears whole or not at all.

STATUS_WIDTH = 79
STATUS_SECONDS = 20  # between two lines of progress in a log or a notebook
RENAME_WAITS = (0.1, 0.3, 0.6)  # seconds. On Windows a virus scanner may hold a new file for a moment


class InputError(Exception):
    """Something that the user can put right. The message names the cause."""


def emit(stream: TextIO | None, text: str) -> None:
    """Write text, unless the stream is closed, broken or no longer read."""
    if stream is None:
        return
    with suppress(OSError, ValueError, TypeError):  # only a real file on a Unix can be asked
        if not select.select([], [stream], [], 0.2)[1]:
            return
    try:
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
    except (OSError, ValueError):
        with suppress(OSError, ValueError):  # or Python would fail again as it exits, and change the exit code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def on_terminal() -> bool:
    return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


def say(message: str) -> None:
    """A line on stderr. On a terminal it covers the line of progress."""
    emit(sys.stderr, message.ljust(STATUS_WIDTH if on_terminal() else 0) + "\n")


def show(result: str) -> None:
    emit(sys.stdout, result + "\n")


class Status:
    """One line of progress, rewritten in place on a terminal. Elsewhere it is a plain line now and then."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.shown = time.monotonic()

    def update(self, text: str) -> None:
        if not self.quiet and on_terminal():
            emit(sys.stderr, text[:STATUS_WIDTH].ljust(STATUS_WIDTH) + "\r")
        elif not self.quiet and text and time.monotonic() > self.shown + STATUS_SECONDS:
            self.shown = time.monotonic()
            say(text)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_output(path: Path, kind: str, is_kind: Callable[[Path], object]) -> None:
    """An output may replace only an empty file or one of its own kind, and so never an input."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise InputError(f"cannot write {path}: it is a folder, a device or a read-only file")
    if path.exists() and path.stat().st_size and not is_kind(path):
        raise InputError(f"{path} is not {kind}, so it is left as it is; choose another name")


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A hidden file beside `path`, which is gone when the block ends."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides a full disk
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"cannot write {path}: {cause}") from error
    finally:
        draft.unlink(missing_ok=True)


def rename(draft: Path, path: Path) -> Path:
    for seconds in RENAME_WAITS:
        with suppress(PermissionError):
            return draft.replace(path)
        time.sleep(seconds)
    return draft.replace(path)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A draft to write to, which takes the name `path` if the block ends without an error."""
    with draft_of(path) as draft:
        yield draft
        rename(draft, path)


# %% Photos
# A split is `labels.json` and `images/0007.png`. A faulty photo is set aside with its reason, and
# costs only itself. Pixels are read exactly as the grader reads them.

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
MAX_PIXELS = 178_956_970  # the grader's Pillow refuses more
MAX_ASPECT = 100  # long side over short side, which sets the size of the grader's resize


class Photo(NamedTuple):
    idx: int
    path: Path
    label: int
    shape: tuple[int, int, int]


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The image, if its header is within the limits. Faults in decoding it get the file's name too."""
    try:
        with Image.open(path) as image:
            if math.prod(image.size) > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"{image.size} is past the limit of {MAX_PIXELS:,} pixels and {MAX_ASPECT}:1")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot use {path}: {error}") from error


def read_pixels(path: Path) -> Tensor:
    """3 x H x W bytes, with no EXIF rotation."""
    with open_image(path) as image:
        return TF.pil_to_tensor(image.convert("RGB")).contiguous()


def read_photo(index: int, labels: list[object], paths: list[Path], folder: Path) -> Photo:
    if len(labels) > 1:
        raise InputError(f"{folder / 'labels.json'} has {len(labels)} keys for index {index}")
    label = re.fullmatch(r"0*([0-9]{1,3})(\.0*)?", str(labels[0]).strip())
    if not label:
        raise InputError(f"{folder / 'labels.json'}: label {json.dumps(labels[0])} is not a class from 0 to 999")
    if not paths:
        raise InputError(f"{folder / 'images' / f'{index:04d}.png'} is missing")
    if len(paths) > 1:
        raise InputError(f"more than one file has index {index}: {', '.join(map(str, paths))}")
    with open_image(paths[0]) as image:
        return Photo(index, paths[0], int(label[1]), (3, image.height, image.width))


def read_split(folder: Path) -> tuple[list[Photo], list[str]]:
    """The usable photos in index order, and a message for each of the others."""
    if not folder.exists():
        raise InputError(f"no such split: there is no folder {folder}")
    if not (folder / "labels.json").exists():
        raise InputError(
            f"{folder} is not a split, which is a folder with labels.json and images/. For your own photos, "
            "`double-agent split` makes one, and `double-agent fool` makes pictures that fool a model"
        )
    labels, files = defaultdict(list), defaultdict(list)
    try:
        pairs = json.loads((folder / "labels.json").read_bytes(), object_pairs_hook=tuple)  # keeps repeated keys
        if not pairs or not isinstance(pairs, tuple):
            raise ValueError('expected an object with at least one label, such as {"7": 160}')
        for key, label in pairs:
            if not key.strip().isdecimal():
                raise ValueError(f"the key {key!r} is not a photo's index")
            labels[int(key)].append(label)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {folder / 'labels.json'}: {error}") from error
    for path in sorted((folder / "images").glob("*")):
        if path.stem.isdecimal() and path.suffix.lower() in SUFFIXES:
            files[int(path.stem)].append(path)
    photos, faults = [], []
    for index in sorted(labels):
        try:
            photos.append(read_photo(index, labels[index], files[index], folder))
        except InputError as error:
            faults.append(f"photo {index}: {error}")
    return photos, faults


# %% Models
# The weights are found, checked and loaded here. Each model then becomes an Agent: its quick forms,
# and copies that judge.

CPU = torch.device("cpu")


class Weights(NamedTuple):
    names: tuple[str, str]  # the contest's file name, and the published script's
    repo: str
    sha256: str  # of the hub's file. The grader's has other bytes, so loaded weights are known by
    checksum: float  # the sum of p[i] * cos(i) over every tensor


RESNET = Weights(
    ("resnet18.pth", "resnet18.safetensors"),
    "timm/resnet18.tv_in1k",
    "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    2.259,
)
VIT = Weights(
    ("vit_tiny_patch16_224.safetensors", "model.safetensors"),
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "fecf81b492bd13ee7a5297cb74d1d417aac8bf7e1b7d96aed89c4691984587ed",
    53.862,
)
OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
OLD_MAGIC_BYTES = 32  # a file in torch's old format has that number this near its start
GET_WEIGHTS = "Run `python download_models.py DIR` on a machine with network, and set MODELS_DIR to that folder."


def download(weights: Weights) -> Path:
    """The hub's file, in the hub's cache."""
    cached = huggingface_hub.try_to_load_from_cache(weights.repo, "model.safetensors")
    if isinstance(cached, str) and sha256(Path(cached)) == weights.sha256:
        return Path(cached)
    say(f"downloading {weights.repo} into the Hugging Face cache")
    try:
        path = Path(huggingface_hub.hf_hub_download(weights.repo, "model.safetensors", force_download=bool(cached)))
    except Exception as error:  # the hub's HTTP client has errors of its own
        raise InputError(f"cannot download {weights.repo} ({error}). {GET_WEIGHTS}") from error
    if sha256(path) != weights.sha256:
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise InputError(f"the download of {weights.repo} has the wrong hash. {GET_WEIGHTS}")
    return path


def find_weights(weights: Weights, folder: str | Path | None) -> Path:
    named = folder or os.environ.get("MODELS_DIR")
    found = [path for name in weights.names if (path := Path(named or "models", name)).is_file()]
    if named and not found:
        raise InputError(f"{named} has neither {' nor '.join(weights.names)}. {GET_WEIGHTS}")
    return found[0] if found else download(weights)


def refuse_old_format(path: Path) -> None:
    """For a checkpoint that did not load. Today's torch reads its old format only by running the file's code."""
    with path.open("rb") as file:
        start = file.read(OLD_MAGIC_BYTES)
    if OLD_MAGIC in start or tarfile.is_tarfile(path):
        raise InputError(
            f"{path} is in torch's old format, from before its zip format, which cannot be read safely. If you trust "
            "the file, convert it with `torch.save(torch.load(OLD, weights_only=False), NEW)`"
        )


def load_weights(weights: Weights, path: Path) -> nn.Module:
    with torch.device("meta"):
        model = torchvision.models.resnet18() if weights == RESNET else timm.create_model("vit_tiny_patch16_224")
    try:
        state = torch.load(path, "cpu", weights_only=True) if path.suffix == ".pth" else load_file(path)
        model.load_state_dict(state, assign=True)
    except Exception as error:  # a damaged file can raise anything
        refuse_old_format(path)
        raise InputError(f"{path} is damaged, or holds another model. {GET_WEIGHTS}") from error
    tensors = [tensor.detach().flatten().float() for tensor in state.values() if tensor.is_floating_point()]
    wave = torch.arange(max(map(len, tensors))).cos()
    if not abs(sum(float(tensor @ wave[: len(tensor)]) for tensor in tensors) - weights.checksum) < 0.02:
        raise InputError(f"{path} holds other weights than the contest's {weights.repo}. {GET_WEIGHTS}")
    return model.float().eval().requires_grad_(False)


def load_models(folder: str | Path | None, device: torch.device) -> tuple[nn.Module, nn.Module]:
    """ResNet-18 and ViT-Tiny, unmodified."""
    resnet = load_weights(RESNET, find_weights(RESNET, folder))
    vit = load_weights(VIT, find_weights(VIT, folder))
    return resnet.to(device), vit.to(device)


class Engine(NamedTuple):
    """A way to compute. If one fails, a plainer one takes over."""

    device: torch.device
    quick: bool  # whether it uses the rearranged models and low precision

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.quick and has_bfloat16(self.device) else torch.float32

    def __str__(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        return f"{self.device}{name}" + ("" if self.quick else " with the plain models")


def has_bfloat16(device: torch.device) -> bool:
    """In hardware, that is. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return False


@contextmanager
def convolutions_in(precision: str) -> Iterator[None]:
    """Either "ieee", which is true fp32, or "tf32", torch's default on CUDA. Matrix products stay in fp32.

    A setting stops following the top one once it has been set, so only those that do not follow are touched.
    """
    top: Any = torch.backends
    wanted = {top: "ieee" if precision == "ieee" else "none", top.cudnn.conv: precision}
    wanted |= {top.cuda.matmul: "ieee", top.mkldnn.matmul: "ieee"}
    with ExitStack() as undo:
        for setting, value in wanted.items():
            if setting.fp32_precision != value:
                undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = value
        yield


def as_the_grader_calls(model: Model, inputs: Tensor) -> Tensor:
    """One image at a time, in the default memory format, with TF32 as torch leaves it."""
    with convolutions_in("tf32") if inputs.device != CPU else nullcontext():
        return torch.cat([model(image[None].contiguous()) for image in inputs])


def make_agent(model: Any, speed_up: Callable[..., Any], mixes: Sequence[Any], engine: Engine) -> Agent:
    plain = model if engine.device == CPU else copy.deepcopy(model).to(engine.device)
    model = plain
    quick = exact = lambda inputs: Output(plain(inputs), features=inputs)
    if engine.quick:
        model = copy.deepcopy(plain).to(memory_format=torch.channels_last)
        low_precision = None if engine.dtype == torch.float32 else speed_up(model, engine.dtype)
        if engine.device == CPU and hasattr(model, "blocks"):
            use_pointwise(model.blocks)
        exact = speed_up(model, torch.float32)
        quick = low_precision or exact
    judges = [Judge(imitate_tf32(model, chain([first], repeat(rest))), doubt) for first, rest, doubt in mixes]
    head = [layer for layer in plain.modules() if isinstance(layer, nn.Linear)][-1].weight
    confirm = [] if engine.device == CPU else [Judge(partial(as_the_grader_calls, plain), GRADER_DOUBT)]
    return Agent(quick, exact, judges, head, confirm)


def make_roles(models: Sequence[nn.Module], engine: Engine) -> dict[str, tuple[Agent, Agent]]:
    """By type, the fooled agent and the kept one. Far from its boundary, the kept one's quick form is judge enough."""

    def kept(agent: Agent) -> Agent:
        glance = Judge(lambda inputs: agent.quick(inputs).logits, QUICK_DOUBT)
        return agent._replace(judges=[glance, *agent.judges])

    resnet = make_agent(models[0], quick_resnet, RESNET_JUDGES, engine)
    vit = make_agent(models[1], quick_vit, VIT_JUDGES, engine)
    return {"a": (vit, kept(resnet)), "b": (resnet, kept(vit))}


# %% Devices
# A fault of the device, or of the quick path, costs speed and not score. One rule covers them all: a
# batch that fails is halved, and a single item that fails goes to the next engine, in the end the CPU.

ROOM = {"cpu": 4, "mps": 16}  # a batch's places for photos
GPU_ROOM = 64
MOST_WORKERS = 4  # more threads would wait for the GIL, so further cores go inside the operations
Job = Callable[[Engine, Sequence[Any]], None]


def pick_device(name: str | None) -> torch.device:
    """The named device, or else the best one that works. Under torchrun, each rank has a GPU of its own."""
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        if (name or best) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        return (torch.empty(1, device=name) if name else torch.zeros(1, device=best)).device  # zeros need a kernel
    except (RuntimeError, AssertionError, ImportError) as error:
        if name:
            raise InputError(f"cannot use the device {name}: {first_line(error)}") from error
        say(f"warning: going on with the CPU, since {best} failed: {first_line(error)}")
        return CPU


def usual_room(device: torch.device) -> int:
    return ROOM.get(device.type, GPU_ROOM)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("out of memory|allocate memory", str(error)))


class Crew:
    """Threads that run batches until the clock stops. An item's `places` is its share of a batch's memory.

    A thread for each core beats one thread on all cores. The threads last, since cuDNN caches its plans by
    thread, and they are outside the caller's `no_grad`, `inference_mode` and autocast.
    """

    def __init__(self, device: torch.device, clock: Clock, room_on: Callable[[torch.device], int] = usual_room) -> None:
        self.clock = clock
        self.room_on = room_on
        self.say_once = cache(say)
        self.faults: list[tuple[Any, str]] = []
        self.engines = list(dict.fromkeys(Engine(where, quick) for where in (device, CPU) for quick in (True, False)))
        self.room = room_on(device)
        self.threads = torch.get_num_threads()
        self.workers = min(self.threads, MOST_WORKERS) if device == CPU else 1
        own_gpu = partial(torch.cuda.set_device, device) if device.type == "cuda" else None  # it is set by thread
        self.pool = ThreadPoolExecutor(self.workers, initializer=own_gpu)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown()
        torch.set_num_threads(self.threads)

    def pack(self, items: Iterable[Any]) -> list[list[Any]]:
        """Every item in a batch is padded to the largest, so that is the size that counts."""
        batches: list[list[Any]] = []
        for item in items:
            if batches and self.fits([*batches[-1], item]):
                batches[-1].append(item)
            else:
                batches.append([item])
        return batches

    def fits(self, batch: Sequence[Any]) -> bool:
        return len(batch) * max(item.places for item in batch) <= self.room

    def run(self, jobs: Sequence[tuple[Job, Sequence[Any]]]) -> list[tuple[Any, str]]:
        """Gives the items that no engine could do, each with the reason."""

        def work(job: Job, batch: Sequence[Any]) -> None:
            torch.set_num_threads(self.threads // min(self.workers, len(jobs)))
            with suppress(OutOfTime):
                self.attempt(job, batch)

        self.faults = []
        for future in [self.pool.submit(work, *job) for job in jobs]:
            future.result()
        return self.faults

    def attempt(self, job: Job, batch: Sequence[Any]) -> None:
        self.clock.spend(0)
        if len(batch) == 1:
            return self.attempt_one(job, batch[0])
        try:
            if self.fits(batch):
                return job(self.engines[0], batch)
        except (OutOfTime, InputError):
            pass  # the halves will stop at once, or find the photo
        except Exception as error:
            self.say_once(f"warning: trying smaller batches after this: {first_line(error)}")
            if out_of_memory(error):
                self.room = len(batch) * max(item.places for item in batch) // 2
        self.attempt(job, batch[: len(batch) // 2])
        self.attempt(job, batch[len(batch) // 2 :])

    def attempt_one(self, job: Job, item: Any) -> None:
        engines = self.engines
        for engine in engines:
            try:
                job(engine, [item])
                break
            except OutOfTime:
                raise
            except InputError as error:
                return self.faults.append((item, str(error)))
            except Exception as error:
                too_large = out_of_memory(error)
                cause = first_line(error)
                bug = f"the fault is in our code, not in the photo\n{traceback.format_exc()}"
        else:
            return self.faults.append((item, cause if too_large else bug))
        if engine != engines[0] and self.engines is engines:
            say(f"warning: going on with {engine}, since {engines[0].device} failed on the quicker path: {cause}")
            if not (too_large and item.places > 1):  # else only this photo needs the plainer engine
                self.engines = engines[engines.index(engine) :]
                self.room = self.room_on(engine.device)


# %% Saved work
# Every answer goes to a work folder at once, under a fingerprint of all that it depends on. That gives
# resuming, flat memory, and torchrun on any number of machines. The run goes on without the folder too.

HELD_BYTES = 500_000_000  # answers stay in memory as well, up to this: enough for a contest's split
LATE_SECONDS = 2  # how long past the deadline rank 0 waits for the others


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def code_facts(value: Any) -> object:
    """What a constant, function or class does, from its bytecode: in a notebook there is no file to hash."""
    if isinstance(value, type):
        members = vars(value).items()
        return [code_facts(member) for name, member in members if inspect.isfunction(member) or name[:2] != "__"]
    if isinstance(value, property):
        return code_facts(value.fget)
    if inspect.isfunction(value):
        function = inspect.unwrap(value)
        return code_facts(function.__code__), code_facts(function.__defaults__)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, code_facts(value.co_consts)
    if isinstance(value, dict | list | tuple):
        return [code_facts(part) for part in (value.items() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str | range) else None


def code_fingerprint(names: Mapping[str, Any]) -> str:
    """Of a module's own functions, classes and capitalised constants."""
    facts = []
    for name, value in sorted(names.items()):
        own = callable(value) and getattr(value, "__module__", None) == names["__name__"]
        if own or (name.isupper() and name != "LAUNCHED"):
            facts.append(code_facts(value))
    return fingerprint(facts)


class Work:
    """Saved values by name, in a folder that this process holds."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.folder = folder
        self.lock = filelock.FileLock(folder / f"double-agent-{rank}.lock", timeout=0)
        self.held: dict[str, bytes] = {}
        self.warned = False

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(exist_ok=True)
            self.lock.acquire()
        except filelock.Timeout as error:
            raise InputError(f"another run is writing to the same place, and holds {self.folder}") from error
        except (OSError, NotImplementedError) as error:
            say(f"warning: going on without a lock on {self.folder}: {error}")
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self.lock.release()
            Path(self.lock.lock_file).unlink(missing_ok=True)
            self.folder.rmdir()  # only if it is empty

    def save(self, name: str, value: Mapping[str, Any]) -> None:
        data = io.BytesIO()
        torch.save(value, data)
        hold = name in self.held or sum(map(len, list(self.held.values()))) < HELD_BYTES
        try:
            with whole_file(self.folder / f"{name}.answer") as draft:
                draft.write_bytes(data.getvalue())
        except OSError as error:
            hold = True
            if not self.warned:
                say(f"warning: the work stays in memory: {error}")
            self.warned = True
        if hold:
            self.held[name] = data.getvalue()

    def load(self, name: str) -> dict[str, Any]:
        """Empty if it was never saved, or cannot be read."""
        with suppress(Exception):
            data = self.held.get(name) or (self.folder / f"{name}.answer").read_bytes()
            return torch.load(io.BytesIO(data), weights_only=True)
        return {}

    def files(self) -> list[Path]:
        """Those that we wrote, with the drafts that a killed run left."""
        ours = re.compile(r"\.?[0-9a-f]{24}\.answer(\.\d+\.draft)?")
        return [path for path in self.folder.glob("*answer*") if ours.fullmatch(path.name)]

    def finish(self, done: bool) -> None:
        if done:
            for path in self.files():
                with suppress(OSError):
                    path.unlink()
        elif self.files():
            say(f"stopped with work left to do; another run goes on from {self.folder}")


@contextmanager
def stop_on_signals(clock: Clock) -> Iterator[None]:
    """Ctrl-C and SIGTERM only stop the clock, so that the best so far is written."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda *_: setattr(clock, "interrupted", True))
                undo.callback(signal.signal, number, before)
        yield


class Team:
    """torchrun's processes, or just this one. Rank 0 writes the result, and the others wait for it."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))

    def __enter__(self) -> Self:
        if self.size > 1:
            self.store = next(torch.distributed.rendezvous("env://"))[0]
            job = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            self.meeting = f"{job}/{self.store.add(f'meetings/{job}/{self.rank}', 1)}"  # a job may solve many times
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > 1 and self.rank == 0:
            self.store.set(f"{self.meeting}/0", "")

    def gather(self, report: Any) -> list[Any]:
        """For rank 0, every rank's report. If one never comes, the run counts as interrupted."""
        if self.size == 1:
            return [report]
        if self.rank > 0:
            with suppress(RuntimeError):  # rank 0 may take the store with it when it exits
                if not self.clock.interrupted:
                    self.store.set(f"{self.meeting}/{self.rank}", json.dumps(report))
                self.wait_for([f"{self.meeting}/0"], patience=math.inf)
            return []
        keys = [f"{self.meeting}/{rank}" for rank in range(1, self.size)]
        self.wait_for(keys, LATE_SECONDS)
        return [report, *(json.loads(self.store.get(key)) for key in keys if self.store.check([key]))]

    def wait_for(self, keys: list[str], patience: float) -> None:
        while not self.clock.interrupted and not self.store.check(keys):
            self.clock.interrupted |= self.clock.left() < -patience
            time.sleep(0.05)


# %% The schedule
# First every photo gets an answer, in a rush if need be. Then DDN rescues the lost. The time that
# remains goes, in waves, to the answers from which another round is likely to gain the most score.

KINDS = ("a", "b")
WAVE_SHARE = 0.25  # of the answers
WAVE_BATCHES = 6  # the least for each worker, since a worker idles at the end of a wave
PLACE_CELLS = 500 * 500  # a photo takes a place in a batch for each square of this many cells
PLACE_VALUES = 6_000_000  # or for this many values, if that is more
FIRST_PACE = {"cpu": 0.5}  # a worker's seconds for a first answer, until it has been measured
GPU_PACE = 0.1
PACE_LEARNING = 0.4  # the latest batch's weight in the measured pace
DDN_OVERHEAD = 2  # steps' worth of time that a photo takes besides its steps
DDN_OVERTIME = 40  # further steps of a shortened run, while a type has had no success
RUSH_SPEED = 2.2  # over the first round's
CAUTION = 1.2  # the pace may worsen by this much
Key = TypeVar("Key")


class Progress(NamedTuple):
    """Where one answer stands."""

    plans: Sequence[Plan]  # the rounds that it may have
    values: int = 1  # in its image: the score counts the norm over this
    norm: float = math.inf
    done: tuple[str, ...] = ()  # the plans that it has had
    idle: int = 0  # rounds in a row with no gain

    def next_plan(self) -> Plan | None:
        if self.norm == math.inf and self.plans[0].name in self.done and RESCUE.name not in self.done:
            return RESCUE
        if self.norm == 0 or self.idle >= PATIENCE:
            return None
        return next((plan for plan in self.plans if plan.name not in self.done), None)

    def promise(self, plan: Plan) -> float:
        """The score that this plan may gain, for its time. A failure promises most of all."""
        return self.norm / self.values * plan.worth / (1 + self.idle) if self.norm < math.inf else plan.worth

    def after(self, plan: Plan, norm: float) -> Self:
        idle = 0 if norm < (1 - LEAST_GAIN) * self.norm else self.idle + 1
        return self._replace(norm=norm, done=(*self.done, plan.name), idle=idle)

    def record(self, answer: Answer) -> dict[str, Any]:
        """What the work folder holds. The plans are not in it, so a run may go on with another effort."""
        return {"answer": answer._asdict(), "progress": {"norm": self.norm, "done": self.done, "idle": self.idle}}


def schedule(progress: Mapping[Key, Progress], least: int, clock: Clock) -> Iterator[dict[Plan, list[Key]]]:
    """Wave after wave, who gets which plan. The caller runs each wave, and brings `progress` up to date."""
    while clock.left() > 0:
        due = {key: plan for key, state in progress.items() if (plan := state.next_plan())}
        unanswered = [key for key in due if not progress[key].done]
        lost = [key for key in due if progress[key].norm == math.inf]
        promising = sorted(due, key=lambda key: progress[key].promise(due[key]), reverse=True)
        wave = defaultdict(list)
        for key in unanswered or lost or promising[: max(least, int(WAVE_SHARE * len(progress)))]:
            wave[due[key]].append(key)
        if not wave:
            return
        yield wave


class Task(NamedTuple):
    """One photo and type."""

    photo: Photo
    kind: str
    digest: str  # of the photo's file
    name: str  # in the work folder

    @property
    def member(self) -> str:
        return member_name(self.photo.idx, self.kind)

    @property
    def side(self) -> int:
        return min(self.photo.shape[1:])

    @property
    def places(self) -> int:
        cells = (self.side / cell_side(self.photo.shape)) ** 2
        return math.ceil(max(cells / PLACE_CELLS, math.prod(self.photo.shape) / PLACE_VALUES))

    def unchanged(self) -> bool:
        with suppress(OSError):
            return sha256(self.photo.path) == self.digest
        return False

    def pixels(self) -> Tensor:
        if not self.unchanged():
            raise InputError(f"{self.photo.path} changed during the run")
        return read_pixels(self.photo.path)


def by_photo(tasks: Sequence[Task]) -> list[tuple[Task, Task]]:
    return list(zip(tasks[::2], tasks[1::2], strict=True))


class Run:
    """This process's tasks, and how far each has come."""

    def __init__(self, tasks: Sequence[Task], effort: str, work: Work, clock: Clock, status: Status) -> None:
        self.work = work
        self.clock = clock
        self.status = status
        self.faulty: set[int] = set()
        self.progress = {}
        for task in tasks:
            fresh = Progress(ROUNDS[task.kind][: EFFORTS[effort]], math.prod(task.photo.shape))
            self.progress[task] = fresh._replace(**work.load(task.name).get("progress", {}))

    def record(self, task: Task, plan: Plan, answer: Answer) -> None:
        state = self.progress[task].after(plan, answer.norm)
        self.work.save(task.name, state.record(answer))
        self.progress[task] = state
        self.status.update(self.describe())

    def drop(self, photo: Photo, reason: str) -> None:
        if photo.idx not in self.faulty:
            say(f"warning: giving up on photo {photo.idx} ({photo.path.name}): {reason}")
        self.faulty.add(photo.idx)
        for task in [task for task in self.progress if task.photo == photo]:
            del self.progress[task]

    def describe(self) -> str:
        states = list(self.progress.values())
        costs = sorted(state.norm / state.values for state in states if state.norm < math.inf)
        _, score = best_prefix(costs, len(states) // 2)
        return f"score so far {score:.3f}, {len(costs)} of {len(states)} answers{self.clock.note()}"


def improve(run: Run, tasks: Sequence[Task], plan: Plan, agents: tuple[Agent, Agent], engine: Engine) -> None:
    """One round for a batch of one type: from the work folder, through the search, and back."""
    batch = Batch([task.pixels() for task in tasks], engine.device, engine.dtype)
    labels = torch.tensor([task.photo.label for task in tasks], device=engine.device)
    problem = pose(*agents, batch, labels, run.clock)
    answers = [Answer(**run.work.load(task.name).get("answer", {})) for task in tasks]
    flat = [a._replace(delta=None if a.delta is None else batch.flatten(a.delta)) for a in answers]
    for row, answer in enumerate(search_round(problem, plan, flat)):
        grid = None if answer.delta is None else batch.unflatten(answer.delta, row).clone()
        run.record(tasks[row], plan, answer._replace(delta=grid))


def run_search(run: Run, models: Sequence[nn.Module], crew: Crew) -> bool:
    """Gives whether the search came to its end, before the clock did."""
    roles = cache(partial(make_roles, models))
    building = threading.Lock()
    paces: dict[Engine, float] = {}

    def job(plan: Plan, engine: Engine, tasks: Sequence[Task]) -> None:
        with building:
            agents = roles(engine)[tasks[0].kind]
        waiting = sum(not state.done for state in list(run.progress.values()))
        pace = paces.get(engine, FIRST_PACE.get(engine.device.type, GPU_PACE))
        rush = run.clock.left() < CAUTION * pace * waiting / crew.workers
        started = time.monotonic()
        improve(run, tasks, RUSH if rush else plan, agents, engine)
        seconds = (time.monotonic() - started) / len(tasks) * (RUSH_SPEED if rush else 1)
        paces[engine] = pace + PACE_LEARNING * (seconds - pace)

    for wave in schedule(run.progress, WAVE_BATCHES * crew.room * crew.workers, run.clock):
        jobs = []
        for (plan, tasks), kind in product(wave.items(), KINDS):
            alike = sorted((task for task in tasks if task.kind == kind), key=lambda task: (task.places, task.side))
            jobs += [(partial(job, plan), batch) for batch in crew.pack(alike)]
        jobs.sort(key=lambda job: job[1][0].side)  # small photos weigh most in the score
        with convolutions_in("ieee"):
            for task, reason in crew.run(jobs):
                run.drop(task.photo, reason)
    return not any(state.next_plan() for state in run.progress.values())


def contest_leads(models: Sequence[Model], label: int, images: Tensor) -> tuple[Tensor, Tensor]:
    """The fooled and the kept lead, through the grader's pipeline. The two images are types A and B."""
    images = images.clamp(0, 1)
    inputs = preprocess(images.cpu()).to(images.device) if images.is_mps else preprocess(images)  # MPS: no backward
    labels = torch.full((len(images),), label, device=images.device)
    resnet, vit = (lead(model(inputs), labels) for model in models)
    return torch.stack([vit[0], resnet[1]]), torch.stack([resnet[0], vit[1]])


@torch.no_grad()
def succeeds(models: Sequence[Model], label: int, images: Tensor) -> list[bool]:
    """Whether the images of types A and B succeed, as the grader calls the models."""
    fooled, kept = contest_leads([partial(as_the_grader_calls, model) for model in models], label, images)
    return ((fooled < 0) & (kept > 0)).tolist()


def ddn_on_photo(image: Tensor, label: int, models: Sequence[Model], clock: Clock, **recipe: Any) -> Iterator[Tensor]:
    """After each step, the best perturbations of types A and B."""

    def leads(delta: Tensor) -> tuple[Tensor, Tensor]:
        clock.passes += len(models) * len(delta)
        return contest_leads(models, label, image + delta.view(2, *image.shape))

    pixels = image.flatten().expand(2, -1)
    return (best.view(2, *image.shape) for best in ddn(leads, -pixels, 1 - pixels, **recipe))


def run_ddn(run: Run, models: Sequence[nn.Module], crew: Crew, asked: int, **recipe: float) -> bool:
    """The published recipe, photo by photo. Its schedule is cut to each photo's share of the time."""
    placed = cache(lambda device: [copy.deepcopy(model).to(device) for model in models])
    step_seconds: list[float] = []

    def afford(attack: Callable[[], Iterator[Tensor]], seconds: float) -> int:
        if seconds == math.inf:
            return asked
        if not step_seconds:  # time the last of three steps
            stamps = [time.monotonic() for _ in islice(attack(), 3)]
            step_seconds.append(stamps[2] - stamps[1])
        return min(asked, max(int(seconds / step_seconds[-1]) - DDN_OVERHEAD, DDN_OVERHEAD))

    def job(pair: Sequence[Task], photos_left: int, engine: Engine, _: object) -> None:
        image = from_levels(pair[0].pixels().to(engine.device))
        label = pair[0].photo.label
        attack = partial(ddn_on_photo, image, label, placed(engine.device), run.clock, **recipe)
        steps = afford(attack, run.clock.left() / photos_left)
        hurried = steps < asked
        if hurried:
            crew.say_once(f"warning: DDN's schedule is shortened from {asked} steps, to fit the time limit")

        started = time.monotonic()
        growth = HURRIED_GROWTH if hurried else DDN_GROWTH
        for taken, best in enumerate(attack(steps=steps, first_growth=growth), 1):
            overtime = hurried and taken < steps + DDN_OVERTIME and not best.flatten(1).any(1).all()
            if (taken >= steps and not overtime) or run.clock.left() <= 0:
                break
        step_seconds.append((time.monotonic() - started) / taken)

        plan = RUSH if hurried or taken < steps else RESCUE  # a later run redoes what was cut short
        verdicts = succeeds(placed(engine.device), label, image + best)
        for task, delta, success in zip(pair, best.cpu(), verdicts, strict=True):
            run.record(task, plan, Answer(delta.clone(), float(delta.norm())) if success else Answer())

    pairs = by_photo(list(run.progress))
    pairs = [pair for pair in pairs if any(RESCUE.name not in run.progress[task].done for task in pair)]
    for number, pair in enumerate(pairs):
        for task, reason in crew.run([(partial(job, pair, len(pairs) - number), pair[:1])]):
            run.drop(task.photo, reason)
    return all(state.done for state in run.progress.values())


# %% The zip
# The zip is put together from the saved work, one tensor at a time. Its comment says how good it is,
# so that a later run on the same photos never replaces it with a partial or a worse one.

EXIT_SECONDS = 1.5  # kept free at the end of the time limit, with the three below
TORCHRUN_SECONDS = 4  # its own start and exit
LIMIT_SHARE = 0.01
ZIP_BYTES_A_SECOND = 200e6


class Stamp(NamedTuple):
    photos: str  # their fingerprint, with their labels'
    whole: bool
    score: float

    def beats(self, other: "Stamp") -> bool:
        return self.whole > other.whole or (self.photos == other.photos and self.score > other.score + 1e-6)


NO_ZIP = Stamp("", whole=False, score=0)


def member_name(index: int, kind: str) -> str:
    return f"{index}_{kind}.pt"


def score_text(successes: Mapping[str, int], photos: int, mean_norm: float) -> str:
    counts = ", ".join(f"type {kind.upper()} {number}/{photos}" for kind, number in successes.items())
    score = contest_score(sum(successes.values()), photos, mean_norm)
    return f"successes: {counts}\nmean norm: {mean_norm:.4e}\nscore: {score:.3f}"


@dataclass
class Summary:
    path: Path
    photos: int
    successes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    mean_norm: float = 0
    norms: dict[str, list[float]] = field(default_factory=lambda: {kind: [] for kind in KINDS})  # of the successes
    missed: set[int] = field(default_factory=set)  # photos that lack an attack of either type
    complete: bool = False  # every photo was attacked, and nothing interrupted the run
    passes: float = 0
    seconds: float = 0
    device: str = ""  # at the end of the run

    @property
    def score(self) -> float:
        return contest_score(sum(self.successes.values()), self.photos, self.mean_norm)

    def __str__(self) -> str:
        score = score_text(self.successes, self.photos, self.mean_norm)
        typical = ", ".join(f"type {kind.upper()} {median(norms or [0]):.3f}" for kind, norms in self.norms.items())
        return (
            f"wrote {self.path}\ndevice: {self.device}\n{score}\ntime: {self.seconds:.1f} s\n"
            f"typical norm: {typical} (the median L2 length, with pixels from 0 to 1)\n"
            "The mean norm is a photo's two norms over its 3 x H x W values, averaged over the photos."
        )


def is_submission(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return all(re.fullmatch(r"(.*/)?(\d+_[ab]\.pt)?", name) for name in archive.namelist())
    return False


def add_member(archive: zipfile.ZipFile, name: str, delta: Tensor) -> None:
    with archive.open(name, "w", force_zip64=delta.nbytes > zipfile.ZIP64_LIMIT // 2) as stream:
        torch.save(delta, stream)


def best_prefix(costs: Sequence[float], photos: int) -> tuple[int, float]:
    """How many successes to keep, the cheapest first, and the score. One can cost more through PF than it earns."""
    totals = accumulate(costs, initial=0)
    scores = [contest_score(kept, photos, total / photos) for kept, total in enumerate(totals)]
    return scores.index(max(scores)), max(scores)


def read_stamp(path: Path) -> Stamp | None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return NO_ZIP
    with suppress(OSError, zipfile.BadZipFile, ValueError, TypeError), zipfile.ZipFile(path) as archive:
        return Stamp(*json.loads(archive.comment))
    return None


def score_unstamped(out: Path, tasks: Sequence[Task], photos: str, models: Sequence[Model], clock: Clock) -> Stamp:
    """Another program's zip counts as whole, and is scored for as long as there is time."""
    successes = 0
    total = 0.0
    with zipfile.ZipFile(out) as archive:
        for pair in by_photo(tasks):
            with suppress(Exception):  # whatever does not load, or fit its photo, earns nothing
                clock.spend(0)
                deltas = torch.stack([torch.load(archive.open(task.member), CPU, weights_only=True) for task in pair])
                successes += sum(succeeds(models, pair[0].photo.label, pair[0].pixels() / 255 + deltas))
                total += sum(float(delta.norm()) / delta.numel() for delta in deltas)
    return Stamp(photos, True, contest_score(successes, len(tasks) // 2, total / (len(tasks) // 2)))


def write_answers(archive: zipfile.ZipFile, tasks: Sequence[Task], work: Work, summary: Summary) -> None:
    """Fills in the summary as it goes, so that the summary tells of the zip and of nothing else."""
    costs = {task: work.load(task.name).get("answer", {}).get("norm", math.inf) for task in tasks}
    costs = {task: norm / math.prod(task.photo.shape) for task, norm in costs.items() if norm < math.inf}
    number, _ = best_prefix(sorted(costs.values()), summary.photos)
    kept = set(sorted(costs, key=costs.__getitem__)[:number])
    for task in tasks:
        saved = work.load(task.name)
        answer = Answer(**saved.get("answer", {}))
        delta = torch.zeros(task.photo.shape)
        if not saved or (task not in costs and answer.delta is not None):
            summary.missed.add(task.photo.idx)
        elif task in kept and answer.delta is not None:
            delta = answer.delta if answer.delta.shape == delta.shape else Window(delta.shape).add(answer.delta, delta)
            summary.successes[task.kind] += 1
            summary.norms[task.kind].append(answer.norm)
            summary.mean_norm += costs[task] / summary.photos
        else:
            reason = "its success would cost more score than it earns" if task in costs else "the attack failed"
            say(f"warning: {task.member} is saved as zeros: {reason}")
        add_member(archive, task.member, delta)


def write_zip(tasks: Sequence[Task], work: Work, summary: Summary, photos: str, earlier: Stamp) -> None:
    """To `summary.path`, or beside it if the zip there is better."""
    out = summary.path
    with draft_of(out) as draft:
        with zipfile.ZipFile(draft, "w") as archive:
            write_answers(archive, tasks, work, summary)
            summary.complete = summary.complete and not summary.missed
            stamp = Stamp(photos, summary.complete, summary.score)
            archive.comment = json.dumps(stamp).encode()
        if earlier.beats(stamp):
            word = "worse" if stamp.whole else "partial"
            names = (out.with_suffix(f".{word}{number}.zip") for number in chain([""], count(2)))
            summary.path = next(path for path in names if (there := read_stamp(path)) and not there.beats(stamp))
            say(f"warning: {out} is left as it was, with its score of {earlier.score:.3f}, since this result is {word}")
        rename(draft, summary.path)


# %% Solve
# `solve` checks what it is given, runs the search or DDN against the clock, and writes the zip.

SECONDS_A_PHOTO = 6  # the default time limit: 600 s for a split of the contest, which allows 720
LEAST_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    method: str = "search"  # or "ddn"
    effort: str | None = None  # for the search: fast, normal or best (the default)
    steps: int | None = None  # for DDN: 100 by default
    margin: float | None = None  # for DDN: 0.2 by default
    radius: float = DDN_RADIUS
    time_limit: float | None = None  # in seconds
    models: str | Path | None = None  # the weights' folder: MODELS_DIR by default, else `models`
    device: str | None = None  # the best there is by default
    quiet: bool = False  # no progress

    def __post_init__(self) -> None:
        searching = self.method == "search"
        for wrong, message in (
            (self.method not in ("search", "ddn"), "--method must be search or ddn"),
            (self.effort not in (None, *EFFORTS), "--effort must be fast, normal or best"),
            (self.effort and not searching, "--effort goes with --method search only"),
            (searching and (self.steps, self.margin) != (None, None), "--steps and --margin go with --method ddn only"),
            (self.steps is not None and self.steps < 1, "--steps must be 1 or more"),
            (not 0 <= (self.margin or 0) < math.inf, "--margin must be a finite number, 0 or more"),
            (self.time_limit is not None and not self.time_limit > 0, "--time-limit must be above 0 seconds, or inf"),
        ):
            if wrong:
                raise InputError(message)


def make_tasks(photos: Sequence[Photo], settings: Settings, device: torch.device) -> list[Task]:
    """Saved work goes on under another effort or time limit, but not under other code."""
    recipe = settings.method, settings.steps, settings.margin, settings.radius
    facts = code_fingerprint(globals()), device.type, recipe
    tasks = []
    for photo in photos:
        digest = sha256(photo.path)
        tasks += [Task(photo, kind, digest, fingerprint(facts, photo.idx, photo.label, digest, kind)) for kind in KINDS]
    return tasks


def deadline_for(started: float, limit: float, tasks: Sequence[Task]) -> float:
    zip_bytes = sum(torch.float32.itemsize * math.prod(task.photo.shape) for task in tasks)
    launcher = TORCHRUN_SECONDS if "WORLD_SIZE" in os.environ else 0
    return started + (1 - LIMIT_SHARE) * limit - EXIT_SECONDS - launcher - zip_bytes / ZIP_BYTES_A_SECOND


def conclude(tasks: Sequence[Task], reports: list, work: Work, summary: Summary, photos: str, earlier: Stamp) -> None:
    """Rank 0's part: write the zip, and say what it lacks. A rank reports its faulty photos, and whether it ended."""
    faulty = {index for theirs, _ in reports for index in theirs}
    changed = {task.photo for task in tasks[::2] if not task.unchanged()}
    for photo in changed:
        if photo.idx not in faulty:
            say(f"warning: skipping photo {photo.idx}: {photo.path} changed during the run")
        summary.missed.add(photo.idx)
        faulty.add(photo.idx)
    write_zip([task for task in tasks if task.photo not in changed], work, summary, photos, earlier)
    if unanswered := summary.missed - faulty:
        say(f"warning: {len(unanswered)} of {summary.photos} photos were not reached, for one type or both")
    work.finish(done=not unanswered and all(ended for _, ended in reports))


@torch.inference_mode(False)
def solve(
    split: str | Path | None = None, out: str | Path = "submission.zip", started: float | None = None, **options: Any
) -> Summary:
    """Attack a split and write the zip. `options` are the fields of Settings.

    The time limit runs from `started`, a `time.monotonic()` reading, or else from this call.
    """
    started = started or time.monotonic()
    names = [option.name for option in fields(Settings)]
    if unknown := options.keys() - names:
        raise InputError(f"solve() has no option {min(unknown)}; it has {', '.join(names)}")
    settings = Settings(**options)
    split = split or Path(os.environ.get("DATA_DIR", "dataset"), os.environ.get("TEST_SPLIT", "test_public"))
    photos, faults = read_split(Path(split))
    for fault in faults:
        say(f"warning: skipping {fault}")
    if not photos:
        raise InputError(f"{split} has no usable photo")
    out = Path(out).resolve()
    check_output(out, "a submission zip", is_submission)
    device = pick_device(settings.device)
    models = load_models(settings.models, CPU)  # there, a broken device cannot spoil them

    tasks = make_tasks(photos, settings, device)
    summary = Summary(out, len(photos) + len(faults))
    limit = settings.time_limit or max(LEAST_SECONDS, SECONDS_A_PHOTO * summary.photos)
    clock = Clock(deadline_for(started, limit, tasks))
    team = Team(clock)
    status = Status(settings.quiet or team.rank > 0)
    work = Work(out.with_name(f"{out.name}.work"), team.rank)
    with stop_on_signals(clock), team, work, Crew(device, clock) as crew:
        if not settings.quiet:
            say(f"solving on {crew.engines[0]}")
        which = fingerprint([(task.member, task.digest, task.photo.label) for task in tasks])
        earlier = NO_ZIP if team.rank > 0 else read_stamp(out) or score_unstamped(out, tasks, which, models, clock)
        ours = [task for pair in by_photo(tasks)[team.rank :: team.size] for task in pair]
        run = Run(ours, settings.effort or "best", work, clock, status)
        if settings.method == "ddn":
            margin = DDN_MARGIN if settings.margin is None else settings.margin
            ended = run_ddn(run, models, crew, settings.steps or DDN_STEPS, margin=margin, radius=settings.radius)
        else:
            ended = run_search(run, models, crew)
        status.update("")
        reports = team.gather([list(run.faulty), ended and not clock.interrupted])
        summary.complete = not clock.interrupted and not faults
        if team.rank == 0:
            conclude(tasks, reports, work, summary, which, earlier)
    summary.device = str(crew.engines[0])
    summary.passes = clock.passes
    summary.seconds = time.monotonic() - started
    if team.rank == 0:
        show(str(summary))
    return summary


# %% Main


def exit_code(command: Callable[[], int]) -> int:
    """Run a command. Whatever stops it gives exit code 2, and one line if the user can put it right."""
    try:
        return command()
    except (InputError, OSError) as error:
        say(f"error: {error}")
    except KeyboardInterrupt:
        say("error: interrupted before there was anything to write")
    except Exception:
        say(f"error: an unexpected fault, in our code or in the device\n{traceback.format_exc()}")
    return 2


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", metavar="DIR", help="the weights' folder (default: $MODELS_DIR, else models)")
    parser.add_argument("--device", help="such as cpu, cuda or mps (default: the best there is)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("split", nargs="?", help="images/ and labels.json (default: $DATA_DIR/$TEST_SPLIT)")
    parser.add_argument("out", nargs="?", default="submission.zip", help="default: submission.zip")
    parser.add_argument("--method", choices=("search", "ddn"), default="search", help="default: search")
    parser.add_argument("--effort", choices=EFFORTS, help="of the search (default: best)")
    parser.add_argument("--steps", type=int, help="of DDN (default: 100)")
    parser.add_argument("--margin", type=float, help="of DDN (default: 0.2)")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="or inf (default: 6 a photo, at least 60)")
    add_model_options(parser)
    parser.add_argument("--quiet", action="store_true", help="hide the progress")
    parser.set_defaults(started=LAUNCHED)
    parser.epilog = "Exit code 0: every photo was attacked. 1: a zip is written, but not every photo was. 2: no zip."


def run(args: argparse.Namespace) -> int:
    return 0 if solve(**vars(args)).complete else 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Solve a Double Agent Dilemma split.")
    add_arguments(parser)
    args = parser.parse_intermixed_args(argv)
    if argv is not None:
        args.started = None  # a caller's time runs from now
    return exit_code(lambda: run(args))


if __name__ == "__main__":
    sys.exit(main())
