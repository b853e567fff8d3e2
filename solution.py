"""Double Agent Dilemma (IOAI 2026): the smallest perturbations that make two classifiers disagree.

    python solution.py data/lbB out.zip

For each photo, type A fools ViT-Tiny and leaves ResNet-18 right; type B does the opposite.
On two CPU cores and 100 photos, `--effort fast` matches the published DDN recipe's norm in a seventieth of
its time. The default is 16% smaller, in 600 s there or 109 s on an H100 (docs/benchmarks.md).

The first half of this file is the method, and reads without the second: the settings, the grader's
view, the problem, the judges, the quick models, the search and DDN. The second half runs it: messages
and files, photos, models, devices, the rounds, the zip and main.
"""

import time

LAUNCHED = time.monotonic()  # before the slow imports, which count against the time limit

import argparse
import copy
import hashlib
import io
import json
import math
import os
import re
import signal
import sys
import threading
import traceback
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate, chain, count, islice, repeat
from pathlib import Path, PurePosixPath
from statistics import median
from typing import Any, NamedTuple, Protocol, Self, TextIO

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
MEND = Plan("mend", slack=0.01)  # for another program's answer that TF32 would undo: it only lands
RESCUE = Plan("rescue", slack=0.2, ddn_steps=100)  # where the search did not land
BLOCK_CHOICES = (range(12), range(7, 12), range(11, 12), range(2, 7))  # each finds sinks that the others miss
SINKS_A_ROUND = 6
WIDENINGS = 3  # how many times `best` may go through its wide rounds, each time with new starts and a longer finish


def vit_rounds() -> Iterator[Plan]:
    """The ViT is smooth, but has many basins: its time goes to starts."""
    heats: tuple[Heat, ...] = (Heat(steps=1, shrink=0.5), Heat(1, 0.4), Heat(1, 0.08))
    yield Plan("fast", slack=0.32, rivals=4, racers=2, heats=heats)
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
    heats: tuple[Heat, ...] = (Heat(steps=3, shrink=0.6),)
    yield Plan("fast", slack=0.45, rivals=5, racers=1, heats=heats)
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


def crop(image: Tensor) -> Tensor:
    return TF.center_crop(TF.resize(image, [RESIZE], antialias=True), [CROP])


def preprocess(images: Iterable[Tensor]) -> Tensor:
    """The grader's own pipeline, after its clamp. The images may differ in size."""
    return TF.normalize(torch.stack([crop(image) for image in images]), MEAN, STD)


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


class Lens(NamedTuple):
    """What a resize and a crop make of a photo with a grid added: clean + rows @ grid @ cols.T."""

    clean: Tensor
    rows: Tensor
    cols: Tensor


class Window(NamedTuple):
    """The visible part of a photo, as a grid of square cells. In all but large photos a cell is one pixel.

    A cell's value is its pixels' value times its side, so that a grid has the norm of its perturbation.
    """

    pixels: Tensor  # the whole photo, as bytes
    cell: int
    row_span: slice
    col_span: slice
    lenses: Sequence[Lens]  # one for each pipeline. The contest's two models share theirs

    def cells(self, image: Tensor) -> Tensor:
        """A view of the image: 3 x height x cell x width x cell."""
        return image[:, self.row_span, self.col_span].unflatten(2, (-1, self.cell)).unflatten(1, (-1, self.cell))

    @property
    def size(self) -> torch.Size:
        return self.cells(self.pixels).shape[1::2]

    def add(self, grid: Tensor, image: Tensor) -> Tensor:
        """Add a grid to a whole image in place, since a copy of a large photo is costly."""
        self.cells(image).add_(grid[:, :, None, :, None] / self.cell)
        return image

    def as_grid(self, delta: Tensor) -> Tensor:
        """The grid that is nearest to a perturbation of the whole photo. A grid stays as it is."""
        return self.cells(delta).mean((2, 4)) * self.cell if delta.shape == self.pixels.shape else delta

    def as_whole(self, delta: Tensor) -> Tensor:
        return delta if delta.shape == self.pixels.shape else self.add(delta, torch.zeros(self.pixels.shape))


@lru_cache(maxsize=256)  # photos of one size share their matrices
def visible_axis(size: int, short: int, cell: int) -> tuple[Tensor, slice]:
    matrix, seen = axis_matrix(size, short)
    span = slice(seen.start, seen.start + cell * math.ceil((seen.stop - seen.start) / cell))
    return matrix[:, span].unflatten(1, (-1, cell)).sum(2) / math.sqrt(cell), span


def graders_window(pixels: Tensor) -> Window:
    _, height, width = pixels.shape
    cell = cell_side(pixels.shape)
    rows, row_span = visible_axis(height, min(height, width), cell)
    cols, col_span = visible_axis(width, min(height, width), cell)
    return Window(pixels, cell, row_span, col_span, [Lens(crop(from_levels(pixels)).clone(), rows, cols)])


def padded(tensors: Sequence[Tensor], shape: Sequence[int], fill: int = 0) -> Tensor:
    """A stack of tensors, each in the corner of this shape."""
    stack = tensors[0].new_full((len(tensors), *shape), fill)
    for row, tensor in zip(stack, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return stack


class Batch:
    """Windows of any sizes, padded to one. A perturbation, `delta`, is a flat row of the padded grid."""

    def __init__(self, windows: Sequence[Window], device: torch.device, dtype: torch.dtype) -> None:
        self.windows = windows
        self.device = device
        heights, widths = zip(*(window.size for window in windows), strict=True)
        self.shape = (3, PAD_TO * math.ceil(max(heights) / PAD_TO), PAD_TO * math.ceil(max(widths) / PAD_TO))
        self.cell = torch.tensor([[window.cell] for window in windows], device=device)
        self.lenses = []
        for lenses in zip(*(window.lenses for window in windows), strict=True):
            clean, rows, cols = zip(*lenses, strict=True)
            down = padded(rows, (len(rows[0]), self.shape[1])).to(device, dtype)
            across = padded(cols, (len(cols[0]), self.shape[2])).to(device, dtype)
            self.lenses.append(Lens(torch.stack(clean).to(device), down, across))
        joined = torch.cat([window.pixels.flatten() for window in windows]).to(device)  # one transfer serves them all
        parts = joined.split([window.pixels.numel() for window in windows])
        self.photos = [part.view(window.pixels.shape) for part, window in zip(parts, windows, strict=True)]

    def flatten(self, delta: Tensor, photo: int) -> Tensor:
        return padded([self.windows[photo].as_grid(delta)], self.shape).flatten()

    def unflatten(self, delta: Tensor, photo: int) -> Tensor:
        height, width = self.windows[photo].size
        return delta.view(self.shape)[:, :height, :width]

    def box(self) -> tuple[Tensor, Tensor]:
        """How far each cell may fall and rise before one of its pixels leaves [0, 1]. The padding stays at 0."""
        cells = [window.cells(pixels) for window, pixels in zip(self.windows, self.photos, strict=True)]
        darkest = padded([pixels.amin(2).amin(3) for pixels in cells], self.shape).flatten(1)
        brightest = padded([pixels.amax(2).amax(3) for pixels in cells], self.shape, fill=255).flatten(1)
        return from_levels(darkest).mul_(-self.cell), from_levels(255 - brightest).mul_(self.cell)

    def crops(self, delta: Tensor, ids: Tensor) -> list[Tensor]:
        """Only the change goes through the matrices, so low precision errs by a share of delta, not of the photo."""
        grids = delta.to(self.lenses[0].rows.dtype).view(-1, *self.shape)
        return [clean[ids] + rows[ids, None] @ grids @ cols[ids, None].mT for clean, rows, cols in self.lenses]

    @cached_property
    def normalise(self) -> Callable[[Tensor], Tensor]:
        mean, std = torch.tensor([MEAN, STD], device=self.device).view(2, 3, 1, 1)
        return lambda crops: (crops - mean) / std

    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        return self.normalise(self.crops(delta, ids)[0])

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        """What the grader's models would see, to the last bit."""
        crops = []
        for row, photo in zip(delta, ids.tolist(), strict=True):
            image = self.windows[photo].add(self.unflatten(row, photo), from_levels(self.photos[photo]))
            crops.append(crop(image.clamp_(0, 1)))
        return self.normalise(torch.stack(crops))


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
    confirm: Sequence[Judge] = ()  # the grader's own call, too slow for any but the answers that have passed the rest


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

    def flatten(self, delta: Tensor, photo: int) -> Tensor: ...
    def unflatten(self, delta: Tensor, photo: int) -> Tensor: ...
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
RESNET_JUDGES = (("fp32", "fp32", 0.2), ("rounded", "truncated", 0.06), ("truncated", "truncated", 0.035))
VIT_JUDGES = (("fp32", "fp32", 0.1), ("truncated", "fp32", 0.015), ("rounded", "fp32", 0.002))  # it has one only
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


def ask(judges: Sequence[Judge], sign: int, inputs: Tensor, labels: Tensor, clock: Clock) -> Tensor:
    """Each row's worst margin, less the last judge's doubt. A row that fails, or is beyond doubt, skips the rest."""
    worst = inputs.new_full(labels.shape, CLEAR)
    rows = torch.arange(len(labels), device=labels.device)
    for model, doubt in judges:
        if len(rows):
            clock.passes += FORWARD_PASS * len(rows)
            margins = sign * lead(model(inputs[rows]), labels[rows])
            worst[rows] = worst[rows].minimum(margins.nan_to_num(-CLEAR))
            rows = rows[(worst[rows] > 0) & (worst[rows] < doubt)]
    return worst - judges[-1].doubt if judges else worst


@torch.no_grad()
def judge(problem: Problem, delta: Tensor) -> Tensor:
    """Rows x 2: the margin to spare in the fooled model and in the kept one. An answer needs both to be 0 or more."""
    inputs = problem.view.true_view(delta, problem.ids)
    fooled = ask(problem.fool.judges, -1, inputs, problem.labels, problem.clock)
    kept = ask(problem.keep.judges, +1, inputs, problem.labels, problem.clock)
    if not inputs.is_cpu:  # on a CPU, the first judge has the grader's arithmetic
        rows = indices((fooled >= 0) & (kept >= 0))
        passed = inputs[rows], problem.labels[rows], problem.clock
        fooled[rows] = fooled[rows].minimum(ask(problem.fool.confirm, -1, *passed))
        kept[rows] = kept[rows].minimum(ask(problem.keep.confirm, +1, *passed))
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
    done: tuple[str, ...] = ()  # the rounds that it has had
    idle: int = 0  # rounds in a row with no gain
    fragile: bool = False  # it succeeds here, but not in every judge's arithmetic. The search gives no such answer

    def order(self) -> tuple[bool, bool, float]:
        """The lower, the better: a success, then one that holds in TF32, then a small one."""
        return self.norm == math.inf, self.fragile, self.norm

    def or_better(self, other: "Answer") -> Self:
        """With the other's perturbation if that is better, and still with its own history."""
        best = other if other.order() < self.order() else self
        return self._replace(delta=best.delta, norm=best.norm, fragile=best.fragile)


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


def along(normals: Tensor, delta: Tensor) -> Tensor:
    """Rows x planes: how far delta goes along each normal."""
    return (normals @ delta[:, None].mT).squeeze(2)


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
    needed = aim - planes.margins + along(planes.normals, planes.origin)
    weights = torch.zeros_like(needed)
    point = free = target
    for step in range(NEWTON_STEPS):
        movable = planes.normals
        if step > 0:  # a clamped value does not follow the weights
            movable = torch.eq(point, free, out=free)[:, None] * planes.normals
        slopes = movable @ planes.normals.mT
        shortfall = (needed - along(planes.normals, point)).nan_to_num(0, 0, 0)
        weights = least_weights(slopes, shortfall + (slopes * weights[:, None]).sum(2))
        free = target
        for normal, weight in zip(planes.normals.unbind(1), weights.unbind(1), strict=True):
            free = free.addcmul(normal, weight[:, None])
        point = free.clamp(problem.low, problem.high)
    return point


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
    part = problem  # the rows that are still landing
    with suppress(OutOfTime):  # what has landed by then is kept
        for tries_left in reversed(range(tries)):
            margins = judge(part, delta)
            spare = margins.amin(1)
            better = indices((spare >= 0) & (delta.norm(dim=1) < norms[rows]))
            best[rows[better]] = delta[better]
            norms[rows[better]] = delta[better].norm(dim=1)
            guarded[rows] |= margins[:, 1] < NEAR

            again = indices((spare < 0) | ((spare > slack) & (norms[rows] > 0)))
            if not len(again) or not tries_left:
                break
            part = replace(part, guarded=guarded[rows])[again]
            rows = rows[again]
            planes, _ = linearise(part, delta[again], torch.full_like(rows, ANY))
            planes = planes._replace(margins=margins[again, : planes.margins.shape[1]])
            delta = project(part, (1 - LANDING_SHRINK) * planes.origin, planes, slack / 2)
            slack *= BOLDER
    return as_answers(problem, best, norms, guarded)


def stack_deltas(problem: Problem, answers: Sequence[Answer]) -> Tensor:
    """The answers as rows of delta, with zeros where there is none."""
    rows = []
    for (delta, *_), photo in zip(answers, problem.ids.tolist(), strict=True):
        rows.append(torch.zeros(problem.low.shape[1]) if delta is None else problem.view.flatten(delta, photo))
    return torch.stack(rows).to(problem.low)


def as_answers(problem: Problem, delta: Tensor, norms: Tensor, guarded: Tensor) -> list[Answer]:
    """Rows of delta as answers, on the host and without their padding. A failure has an infinite norm."""
    rows = zip(delta.cpu(), problem.ids.tolist(), norms.tolist(), guarded.tolist(), strict=True)
    return [Answer(problem.view.unflatten(row, photo).clone(), norm, guard) for row, photo, norm, guard in rows]


def search_round(problem: Problem, plan: Plan, answers: Sequence[Answer]) -> list[Answer]:
    """For each row, the smaller of its answer so far and this round's."""
    zero = torch.zeros_like(problem.low)
    norms = zero.new_tensor([answer.norm for answer in answers])
    anyone = torch.full_like(problem.labels, ANY)
    problem = replace(problem, guarded=problem.guarded.new_tensor([answer.guarded for answer in answers]))

    racers = rank(problem, plan, [answer.raced for answer in answers]) if plan.racers else []
    starts = list(racers)
    if plan.ddn_steps:
        starts.append(Start(rescue(problem, plan.ddn_steps), anyone, norms))
    if plan.sinks:
        starts += probe(problem, plan, PROBE_REACH * norms.nan_to_num(posinf=DDN_RADIUS))
    if not starts or norms.isfinite().any():  # the answer so far defends its place
        starts.append(Start(stack_deltas(problem, answers), anyone, norms))

    aim = problem.fool.judges[-1].doubt + plan.slack / 2
    for heat in plan.heats:
        starts = best_of([walk(problem, start, heat, aim) for start in starts], heat.survivors)
    landed = land(problem, starts[0].delta, plan.slack)

    if racers and len(rows := indices(racers[0].cost <= 0)):  # the photo may succeed as it is
        for row, untouched in zip(rows.tolist(), land(problem[rows], zero[rows], plan.slack, tries=1), strict=True):
            landed[row] = landed[row].or_better(untouched)
    raced = [start.rivals.tolist() for start in racers]
    results = []
    for row, (old, new) in enumerate(zip(answers, landed, strict=True)):
        tried = old.raced + tuple(rivals[row] for rivals in raced)
        results.append(old.or_better(new)._replace(guarded=new.guarded, raced=tried))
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
TERMINAL_SECONDS = 0.2  # and on a terminal
SAVING_SHARE = 0.015  # of a run's time


class InputError(Exception):
    """Something that the user can put right. The message names the cause."""


def emit(stream: TextIO, text: str) -> None:
    with suppress(OSError, ValueError):  # the stream may be closed, as by `| head`
        print(text, end="", file=stream, flush=True)


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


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

    def update(self, describe: Callable[[], str]) -> None:
        pause = TERMINAL_SECONDS if on_terminal() else STATUS_SECONDS
        if not self.quiet and time.monotonic() >= self.shown + pause:
            self.shown = time.monotonic()
            text = describe()
            emit(sys.stderr, text[:STATUS_WIDTH].ljust(STATUS_WIDTH) + "\r" if on_terminal() else text + "\n")

    def clear(self) -> None:
        if not self.quiet and on_terminal():
            emit(sys.stderr, " " * STATUS_WIDTH + "\r")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def check_output(path: Path, kind: str, is_kind: Callable[[Path], object]) -> None:
    """An output may replace only an empty file or one of its own kind, and so never an input."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise InputError(f"cannot write {path}: it is a folder, a device or a read-only file")
    if has_content(path) and not is_kind(path):
        raise InputError(f"{path} is not {kind}, so it is left as it is; choose another name")


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A hidden draft to write to, which takes the name `path` if the block ends without an error."""
    draft = path.with_name(f".{path.name}.draft")  # always this name, so the next run clears up after a killed one
    try:
        yield draft
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides a full disk
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"cannot write {path}: {cause}") from error
    finally:
        draft.unlink(missing_ok=True)


class Saver:
    """Saves the output during a run, so rarely that this takes a small share of the time."""

    def __init__(self, save: Callable[[], None], seconds: float = 0) -> None:
        self.save = save
        self.seconds = seconds  # that a save takes: a guess, until there has been one
        self.saved = time.monotonic()

    def now_and_then(self, now: bool = False) -> None:
        started = time.monotonic()
        if now or started >= self.saved + self.seconds / SAVING_SHARE:
            try:
                self.save()
            except OSError as error:  # there may be room again by the end
                say(f"warning: {error}")
            self.saved = time.monotonic()
            self.seconds = self.saved - started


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


def load_weights(weights: Weights, path: Path) -> nn.Module:
    with torch.device("meta"):
        model = torchvision.models.resnet18() if weights == RESNET else timm.create_model("vit_tiny_patch16_224")
    try:
        state = torch.load(path, "cpu", weights_only=True) if path.suffix == ".pth" else load_file(path)
        model.load_state_dict(state, assign=True)
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"cannot load {path} as the contest's model ({first_line(error)}). {GET_WEIGHTS}") from error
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
    return Agent(quick, exact, judges, head, confirm=[Judge(partial(as_the_grader_calls, plain), GRADER_DOUBT)])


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
LATE_SECONDS = 2  # how long a rank waits for the others, once the clock has stopped
POLL_SECONDS = 0.05
Job = Callable[[Engine, Sequence[Any]], None]
Jobs = Sequence[tuple[Job, Sequence[Any]]]  # each with its batch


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
        self.pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self.threads)

    def pack(self, items: Sequence[Any], among: int = 0) -> list[list[Any]]:
        """Batches that fit. None takes more than a worker's share of what is left, of these or the `among` in all."""
        batches: list[list[Any]] = []
        share = 0
        for number, item in enumerate(items):
            if batches and len(batches[-1]) < share and self.fits([*batches[-1], item]):
                batches[-1].append(item)
            else:
                batches.append([item])
                share = math.ceil(((among or len(items)) - number) / self.workers)
        return batches

    def fits(self, batch: Sequence[Any]) -> bool:
        """Every item in a batch is padded to the largest, so that is the size that counts."""
        return len(batch) * max(item.places for item in batch) <= self.room

    def run(self, jobs: Jobs, meanwhile: Callable[[], None] = lambda: None) -> list[tuple[Any, str]]:
        """Gives the items that no engine could do, each with the reason. `meanwhile` is called as each batch ends."""

        def work(job: Job, batch: Sequence[Any]) -> None:
            torch.set_num_threads(self.threads // min(self.workers, len(jobs)))
            with suppress(OutOfTime):
                self.attempt(job, batch)

        self.faults = []
        for future in as_completed([self.pool.submit(work, *job) for job in jobs]):
            future.result()
            meanwhile()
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
    """The processes that write one output: torchrun's, or just this one. They take turns, and keep other runs out."""

    def __init__(self, out: Path, clock: Clock) -> None:
        self.out = out
        self.clock = clock
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.run_lock = filelock.FileLock(out.with_name(f".{out.name}.lock"), timeout=0)
        self.turn_lock = filelock.FileLock(out.with_name(f".{out.name}.turn"))

    def __enter__(self) -> Self:
        try:
            if self.rank == 0:
                self.run_lock.acquire()
        except filelock.Timeout as error:
            raise InputError(f"another run is writing {self.out}") from error
        except (OSError, NotImplementedError) as error:  # some file systems have no locks. One process needs none
            if self.size > 1:
                raise InputError(f"torchrun's processes need a folder with file locks: {error}") from error
        if self.size > 1:
            self.store = next(torch.distributed.rendezvous("env://"))[0]
            job = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            self.meeting = f"{job}/{self.store.add(f'meetings/{job}/{self.rank}', 1)}"  # a job may solve many times
        return self

    def __exit__(self, *_: object) -> None:
        if self.rank == 0:
            self.run_lock.release()
            for lock in (self.run_lock, self.turn_lock):
                with suppress(OSError):
                    os.unlink(lock.lock_file)
            if self.size > 1:
                self.store.set(f"{self.meeting}/0", "")

    def turn(self) -> AbstractContextManager[object]:
        """Each process reads the output, puts its own part in, and writes it back. So only one may at a time."""
        return self.turn_lock if self.size > 1 else nullcontext()

    def gather(self, report: Any) -> list[Any]:
        """For rank 0, the report of every rank that has one. The others wait for its end, and get their own."""
        if self.size == 1:
            return [report]
        if self.rank > 0:
            with suppress(RuntimeError):  # rank 0 may take the store with it when it exits
                self.store.set(f"{self.meeting}/{self.rank}", json.dumps(report))
                self.wait_for([f"{self.meeting}/0"])
            return [report]
        keys = [f"{self.meeting}/{rank}" for rank in range(1, self.size)]
        self.wait_for(keys)
        with self.turn():  # a late rank may still be writing
            return [report, *(json.loads(self.store.get(key)) for key in keys if self.store.check([key]))]

    def wait_for(self, keys: list[str]) -> None:
        late = 0.0
        while late < LATE_SECONDS and not self.store.check(keys):
            time.sleep(POLL_SECONDS)
            if self.clock.left() <= 0:
                with self.turn():  # the time in which others write does not count
                    late += POLL_SECONDS


# %% The rounds
# First every photo gets an answer. Then DDN rescues the lost. The time that remains goes, in waves,
# to the answers from which another round is likely to gain the most score.

WAVE_SHARE = 0.25  # of the answers
WAVE_BATCHES = 6  # the least for each worker, since a worker idles at the end of a wave
PLACE_CELLS = 500 * 500  # a photo takes a place in a batch for each square of this many cells
PLACE_VALUES = 6_000_000  # or for this many values, if that is more
NO_ANSWER = Answer()


@dataclass(eq=False)
class Task:
    """One answer that is sought, such as type A of one photo."""

    photo: Any
    plans: Sequence[Plan]  # the rounds that it may have
    shape: Sequence[int] = (1, 1, 1)  # the photo's
    kind: str = ""  # a batch holds tasks of one kind
    answer: Answer = NO_ANSWER
    start: Answer = NO_ANSWER  # what that was when the run began, without its delta
    fault: str = ""  # why it was given up

    @property
    def cost(self) -> float:
        """What the answer adds to the score's mean norm."""
        return self.answer.norm / math.prod(self.shape)

    @property
    def reached(self) -> bool:
        return self.answer.norm < math.inf or bool(self.answer.done)

    @cached_property
    def side(self) -> int:
        return min(self.shape[1:])

    @cached_property
    def places(self) -> int:
        cells = (self.side / cell_side(self.shape)) ** 2
        return math.ceil(max(cells / PLACE_CELLS, math.prod(self.shape) / PLACE_VALUES))

    def next_plan(self) -> Plan | None:
        answer = self.answer
        plans = self.plans
        if answer.fragile:
            plans = [MEND, *plans]
        elif answer.norm == math.inf and plans[0].name in answer.done and RESCUE.name not in answer.done:
            plans = [RESCUE]
        elif answer.norm == 0 or answer.idle >= PATIENCE:
            plans = []
        return next((plan for plan in plans if plan.name not in answer.done and not self.fault), None)

    def promise(self, plan: Plan) -> float:
        """The score that this plan may gain, for its time."""
        return math.inf if self.answer.fragile else self.cost * plan.worth / (1 + self.answer.idle)

    def record(self, plan: Plan, found: Answer, clock: Clock) -> None:
        """Keep what a round found. If the clock cut it short, it does not count as done, and is run again."""
        old = self.answer
        if clock.left() <= 0:
            self.answer = old.or_better(found)
        else:
            idle = 0 if found.norm < (1 - LEAST_GAIN) * old.norm else old.idle + 1
            self.answer = found._replace(done=(*old.done, plan.name), idle=idle)


def next_wave(tasks: Sequence[Task], least: int) -> dict[Task, Plan]:
    """Who gets which round now. It is empty when the search has come to its end."""
    due = {task: plan for task in tasks if (plan := task.next_plan())}
    unreached = [task for task in due if not task.reached]
    lost = [task for task in due if task.answer.norm == math.inf]
    promising = sorted(due, key=lambda task: task.promise(due[task]), reverse=True)
    return {task: due[task] for task in unreached or lost or promising[: max(least, int(WAVE_SHARE * len(tasks)))]}


def run_rounds(tasks: Sequence[Task], play: Callable[..., None], crew: Crew, meanwhile: Callable[[], None]) -> None:
    """Wave after wave, until the search or the time ends. `play(plan, engine, batch)` runs and records one round."""
    while crew.clock.left() > 0 and (wave := next_wave(tasks, WAVE_BATCHES * crew.room * crew.workers)):
        groups = defaultdict(list)
        for task in sorted(wave, key=lambda task: (task.places, task.side)):
            groups[wave[task], task.kind].append(task)
        jobs = []
        for (plan, _), group in groups.items():
            jobs += [(partial(play, plan), batch) for batch in crew.pack(group, among=len(wave))]
        jobs.sort(key=lambda job: job[1][0].side)  # small photos weigh most in the score
        for task, reason in crew.run(jobs, meanwhile):
            task.fault = reason


# %% The zip
# The zip is all that a run keeps. An answer needs no history, since the judges can tell at any time
# whether it succeeds and how small it is. So a zip that is there already is simply the start.

KINDS = ("a", "b")
MEMBER = re.compile(r"\d+_[ab]\.pt")
CLUTTER = re.compile(r"\._.*|\.DS_Store")  # what macOS adds to a zip
MAX_MEMBER_BYTES = 2**32  # more than any photo's tensor
HISTORY = ("guarded", "raced", "done", "idle")  # what a member's comment holds of its answer


def member_name(index: int, kind: str) -> str:
    return f"{index}_{kind}.pt"


class Submission(zipfile.ZipFile):
    """An open zip. As in the grader, members go by base name, and of two with one name the later counts."""

    def __init__(self, path: str | Path) -> None:
        try:
            super().__init__(path)
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read {path} as a zip: {error}") from error
        self.members = {PurePosixPath(info.filename).name: info for info in self.infolist() if not info.is_dir()}

    def answer(self, name: str, shape: Sequence[int]) -> Answer:
        """A member that is yet to be judged, with the history in its comment. Another program's has none."""
        answer = NO_ANSWER
        with suppress(Exception):  # as in the grader, whatever does not load is no tensor
            delta = torch.load(io.BytesIO(self.read(self.members[name])), CPU, weights_only=True)
            if delta.shape == shape and delta.is_floating_point() and delta.isfinite().all():
                answer = Answer(delta.detach().float())
                guarded, raced, done, idle = map(json.loads(self.members[name].comment).get, HISTORY)
                answer = Answer(answer.delta, math.inf, bool(guarded), tuple(raced), tuple(done), int(idle))
        return answer


def is_submission(path: Path) -> bool:
    with suppress(InputError), Submission(path) as archive:
        return all(MEMBER.fullmatch(name) or CLUTTER.fullmatch(name) for name in archive.members)
    return False


def add_member(archive: zipfile.ZipFile, name: str, delta: Tensor, comment: str = "") -> None:
    with archive.open(name, "w", force_zip64=delta.nbytes > zipfile.ZIP64_LIMIT // 2) as stream:
        torch.save(delta, stream)
    archive.getinfo(name).comment = comment.encode()


def carry_over(path: Path, archive: zipfile.ZipFile) -> None:
    """Copy the members that the archive lacks, as they are: another rank's, or those that we could not judge."""
    with Submission(path) as earlier:
        for name in sorted(filter(MEMBER.fullmatch, earlier.members.keys() - archive.namelist())):
            with suppress(zipfile.BadZipFile, zlib.error):  # a damaged member is no answer
                archive.writestr(name, earlier.read(earlier.members[name]))
                archive.getinfo(name).comment = earlier.members[name].comment


def best_prefix(costs: Sequence[float], photos: int) -> tuple[int, float]:
    """How many successes to keep, the cheapest first, and the score. One can cost more through PF than it earns."""
    totals = accumulate(costs, initial=0)
    scores = [contest_score(kept, photos, total / photos) for kept, total in enumerate(totals)]
    return scores.index(max(scores)), max(scores)


def worth_keeping(tasks: Sequence[Task]) -> tuple[set[Task], float]:
    """The tasks whose answers raise the score, and that score."""
    costs = {task: cost for task in tasks if (cost := task.cost) < math.inf}
    number, score = best_prefix(sorted(costs.values()), max(1, len(tasks) // len(KINDS)))
    return set(sorted(costs, key=costs.__getitem__)[:number]), score


# %% A run
#     photos + the zips to start from -> answers in memory -> rounds -> the zip, now and then and at the end

FIRST_ROUND_PASSES = 8  # for one answer, with its judging
RUSH_SPEED = 1.8  # over the first round's
PACE_LEARNING = 0.4  # the latest batch's weight in the measured pace
CAUTION = 1.2  # the pace may worsen by this much
DDN_OVERHEAD = 2  # steps' worth of time that a photo takes besides its steps
DDN_OVERTIME = 40  # further steps of a shortened run, while a type has had no success
DDN_WHOLE = Plan("ddn", slack=0)  # how a photo's history tells the whole recipe from a shortened run


class Run:
    """This process's share of a split: its photos and their answers, all in memory."""

    def __init__(self, photos: Sequence[Photo], effort: str, models: Sequence[nn.Module], crew: Crew) -> None:
        self.models = models
        self.crew = crew
        self.clock = crew.clock
        self.pairs = {p: [Task(p, ROUNDS[kind][: EFFORTS[effort]], p.shape, kind) for kind in KINDS] for p in photos}
        self.tasks = [task for pair in self.pairs.values() for task in pair]
        self.windows: dict[Photo, Window] = {}  # of the photos that have been read, and whose starts have been judged
        self.saved: list[Answer] | None = None  # what the zip holds
        self.paces: dict[Engine, float] = {}  # a worker's seconds for a first answer
        self.make_roles = cache(partial(make_roles, models))
        self.building = threading.Lock()

    def agents(self, engine: Engine, kind: str) -> tuple[Agent, Agent]:
        with self.building:
            return self.make_roles(engine)[kind]

    @torch.no_grad()
    def assess(self, task: Task, window: Window, given: Answer, engine: Engine) -> Answer:
        """A zip's member with its norm, if it succeeds."""
        if given.delta is None:
            return NO_ANSWER
        fool, keep = self.agents(engine, task.kind)
        inputs = preprocess([(from_levels(window.pixels) + given.delta).to(engine.device).clamp(0, 1)])
        labels = torch.tensor([task.photo.label], device=engine.device)

        def holds(judges: Sequence[Judge], sign: int) -> bool:
            return bool(ask(judges, sign, inputs, labels, self.clock) > -judges[-1].doubt)

        if not (holds(fool.confirm, -1) and holds(keep.confirm, +1)):
            return NO_ANSWER
        fragile = not (holds(fool.judges, -1) and holds(keep.judges, +1))
        grid = window.as_grid(given.delta)  # the search's own answers are grids, which take less memory
        delta = grid if window.as_whole(grid).equal(given.delta) else given.delta
        return given._replace(delta=delta, norm=float(given.delta.norm()), fragile=fragile)

    def read(self, archives: Sequence[Submission], engine: Engine, batch: Sequence[Task]) -> None:
        """Decode one photo, for the whole run, and take the best answers that the zips have for it."""
        photo = batch[0].photo
        window = graders_window(read_pixels(photo.path))
        if window.pixels.shape != photo.shape:
            raise InputError(f"{photo.path} changed during the run")
        for task in self.pairs[photo]:
            given = (archive.answer(member_name(photo.idx, task.kind), photo.shape) for archive in archives)
            starts = (self.assess(task, window, answer, engine) for answer in given)
            task.answer = min(starts, key=Answer.order, default=NO_ANSWER)
            task.start = task.answer._replace(delta=None)
        self.windows[photo] = window

    def read_all(self, paths: Sequence[Path], meanwhile: Callable[[], None]) -> None:
        with ExitStack() as stack, convolutions_in("ieee"):
            job = partial(self.read, [stack.enter_context(Submission(path)) for path in paths])
            for first, reason in self.crew.run([(job, pair[:1]) for pair in self.pairs.values()], meanwhile):
                for task in self.pairs[first.photo]:
                    task.answer = NO_ANSWER
                    task.fault = reason

    def first_pace(self, engine: Engine, agent: Agent) -> float:
        """From the time of one pass, since a busy machine may be many times slower than any guess."""
        leaf = torch.zeros(1, 3, CROP, CROP, device=engine.device, requires_grad=True)
        for _ in range(2):  # the first builds the kernels
            started = time.monotonic()
            gradient(agent.quick(leaf).logits, leaf).cpu()
        return FIRST_ROUND_PASSES * (time.monotonic() - started)

    def play(self, plan: Plan, engine: Engine, tasks: Sequence[Task]) -> None:
        """One round for a batch of one type. A first round is rushed if the other photos would get none in time."""
        fool, keep = self.agents(engine, tasks[0].kind)
        timed = not tasks[0].reached and self.clock.deadline < math.inf
        if timed:
            pace = self.paces.get(engine) or self.first_pace(engine, fool)
            waiting = sum(not (task.reached or task.fault) for task in self.tasks)
            plan = RUSH if self.clock.left() < CAUTION * pace * waiting / self.crew.workers else plan

        started = time.monotonic()
        batch = Batch([self.windows[task.photo] for task in tasks], engine.device, engine.dtype)
        labels = torch.tensor([task.photo.label for task in tasks], device=engine.device)
        found = search_round(pose(fool, keep, batch, labels, self.clock), plan, [task.answer for task in tasks])
        for task, answer in zip(tasks, found, strict=True):
            task.record(plan, answer, self.clock)
        if timed:
            seconds = (time.monotonic() - started) / len(tasks) * (RUSH_SPEED if plan == RUSH else 1)
            self.paces[engine] = pace + PACE_LEARNING * (seconds - pace)

    def describe(self) -> str:
        kept, score = worth_keeping(self.tasks)
        return f"score so far {score:.3f}, {len(kept)} of {len(self.tasks)} answers{self.clock.note()}"

    def save(self, out: Path, comment: str, team: Team) -> None:
        """Write the whole zip, unless it holds these answers already. The workers may go on meanwhile."""
        tasks = [replace(task) for task in self.tasks]
        if self.saved and all(task.answer is saved for task, saved in zip(tasks, self.saved, strict=True)):
            return
        kept, _ = worth_keeping(tasks)
        with team.turn(), whole_file(out) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.comment = comment.encode()
            for task in (task for task in tasks if task.photo in self.windows):
                answer = task.answer if task in kept else NO_ANSWER
                delta = torch.zeros(task.shape) if answer.delta is None else answer.delta
                history = json.dumps({name: getattr(answer, name) for name in HISTORY})
                name = member_name(task.photo.idx, task.kind)
                add_member(archive, name, self.windows[task.photo].as_whole(delta), history)
            if has_content(out):
                carry_over(out, archive)
        self.saved = [task.answer for task in tasks]

    def tally(self) -> dict[str, list[float]]:
        """What the summary needs, as lists that add up over the ranks. Whatever is amiss is named on stderr."""
        kept, _ = worth_keeping(self.tasks)
        for photo, reason in {task.photo: task.fault for task in self.tasks if task.fault}.items():
            say(f"warning: giving up on photo {photo.idx} ({photo.path.name}): {reason}")
        for task in (task for task in self.tasks if task.reached and task not in kept):
            reason = "its success would cost more score than it earns" if task.cost < math.inf else "the attack failed"
            say(f"warning: {member_name(task.photo.idx, task.kind)} is saved as zeros: {reason}")
        return {
            **{kind: [task.answer.norm for task in kept if task.kind == kind] for kind in KINDS},
            "costs": [task.cost for task in kept],
            "starts": [task.start.norm / math.prod(task.shape) for task in self.tasks if task.start.norm < math.inf],
            "improved": [task.cost for task in kept if task.answer.order() < task.start.order()],
            "reached": [p.idx for p, pair in self.pairs.items() if all(t.reached and not t.fault for t in pair)],
        }


def contest_leads(models: Sequence[Model], label: int, images: Tensor) -> tuple[Tensor, Tensor]:
    """The fooled and the kept lead, through the grader's pipeline. The two images are types A and B."""
    images = images.clamp(0, 1)
    inputs = preprocess(images.cpu()).to(images.device) if images.is_mps else preprocess(images)  # MPS: no backward
    labels = torch.full((len(images),), label, device=images.device)
    resnet, vit = (lead(model(inputs), labels) for model in models)
    return torch.stack([vit[0], resnet[1]]), torch.stack([resnet[0], vit[1]])


def ddn_on_photo(image: Tensor, label: int, models: Sequence[Model], clock: Clock, **recipe: Any) -> Iterator[Tensor]:
    """After each step, the best perturbations of types A and B."""

    def leads(delta: Tensor) -> tuple[Tensor, Tensor]:
        clock.passes += len(models) * len(delta)
        return contest_leads(models, label, image + delta.view(2, *image.shape))

    pixels = image.flatten().expand(2, -1)
    return (best.view(2, *image.shape) for best in ddn(leads, -pixels, 1 - pixels, **recipe))


def run_ddn(run: Run, meanwhile: Callable[[], None], steps: int, **recipe: float) -> None:
    """The published recipe, photo by photo. Its schedule is cut to each photo's share of the time."""
    placed = cache(lambda device: [copy.deepcopy(model).to(device) for model in run.models])
    step_seconds: list[float] = []

    def afford(attack: Callable[[], Iterator[Tensor]], seconds: float) -> int:
        if seconds == math.inf:
            return steps
        if not step_seconds:  # time the last of three steps
            stamps = [time.monotonic() for _ in islice(attack(), 3)]
            step_seconds.append(stamps[2] - stamps[1])
        return min(steps, max(int(seconds / step_seconds[-1]) - DDN_OVERHEAD, DDN_OVERHEAD))

    def job(photos_left: int, engine: Engine, batch: Sequence[Task]) -> None:
        photo = batch[0].photo
        image = from_levels(run.windows[photo].pixels.to(engine.device))
        attack = partial(ddn_on_photo, image, photo.label, placed(engine.device), run.clock, **recipe)
        allowed = afford(attack, run.clock.left() / photos_left)
        hurried = allowed < steps
        if hurried:
            run.crew.say_once(f"warning: DDN's schedule is shortened from {steps} steps, to fit the time limit")

        started = time.monotonic()
        growth = HURRIED_GROWTH if hurried else DDN_GROWTH
        for taken, best in enumerate(attack(steps=allowed, first_growth=growth), 1):
            overtime = hurried and taken < allowed + DDN_OVERTIME and not best.flatten(1).any(1).all()
            if (taken >= allowed and not overtime) or run.clock.left() <= 0:
                break
        step_seconds.append((time.monotonic() - started) / taken)

        graders = [partial(as_the_grader_calls, model) for model in placed(engine.device)]
        fooled, kept = contest_leads(graders, photo.label, image + best)
        successes = (fooled < 0) & (kept > 0)
        for task, delta, success in zip(run.pairs[photo], best.cpu(), successes.tolist(), strict=True):
            found = Answer(delta.clone(), float(delta.norm())) if success else NO_ANSWER
            task.record(RUSH if hurried else DDN_WHOLE, task.answer.or_better(found), run.clock)

    due = [run.pairs[photo] for photo in run.pairs if photo in run.windows]
    due = [pair for pair in due if any(DDN_WHOLE.name not in task.answer.done for task in pair)]
    for number, pair in enumerate(due):
        for task, reason in run.crew.run([(partial(job, len(due) - number), pair[:1])], meanwhile):
            task.fault = reason


# %% Solve
# `solve` checks what it is given, runs the search or DDN against the clock, and says what the zip holds.

SECONDS_A_PHOTO = 6  # the default time limit: 600 s for a split of the contest, which allows 720
LEAST_SECONDS = 60
EXIT_SECONDS = 1.5  # kept free at the end of the time limit, with the two below and the time to write the zip
TORCHRUN_SECONDS = 4  # its own start and exit
LIMIT_SHARE = 0.01
ZIP_BYTES_A_SECOND = 200e6


@dataclass(frozen=True)
class Settings:
    method: str = "search"  # or "ddn"
    effort: str | None = None  # for the search: fast, normal or best (the default)
    start_from: str | Path | Sequence[str | Path] = ()  # for the search: more zips to take answers from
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
            ((self.effort or self.start_from) and not searching, "--effort and --from go with --method search only"),
            (searching and (self.steps, self.margin) != (None, None), "--steps and --margin go with --method ddn only"),
            (self.steps is not None and self.steps < 1, "--steps must be 1 or more"),
            (not 0 <= (self.margin or 0) < math.inf, "--margin must be a finite number, 0 or more"),
            (self.time_limit is not None and not self.time_limit > 0, "--time-limit must be above 0 seconds, or inf"),
        ):
            if wrong:
                raise InputError(message)

    def ddn_recipe(self) -> dict[str, Any]:
        margin = DDN_MARGIN if self.margin is None else self.margin
        return {"steps": self.steps or DDN_STEPS, "margin": float(margin), "radius": float(self.radius)}

    def comment(self) -> str:
        """The zip's: what made it."""
        return json.dumps({"method": self.method} | (self.ddn_recipe() if self.method == "ddn" else {}))


def find_starts(out: Path, settings: Settings) -> list[Path]:
    """The zips to start from. A baseline must be itself, so DDN goes on only from a zip of its own recipe."""
    others = [settings.start_from] if isinstance(settings.start_from, str | Path) else settings.start_from or []
    paths = [out] * has_content(out) + [Path(path).resolve() for path in others]
    for path in paths:
        with Submission(path) as archive:
            if settings.method == "ddn" and archive.comment != settings.comment().encode():
                raise InputError(f"{out} was not made by this DDN recipe, so it is left as it is; choose another name")
            if any(info.file_size > MAX_MEMBER_BYTES for info in archive.infolist()):
                raise InputError(f"{path} has a member that unpacks to over {MAX_MEMBER_BYTES:,} bytes")
            if path != out and not any(map(MEMBER.fullmatch, archive.members)):
                raise InputError(f"{path} is not a submission: it has no member such as 0_a.pt")
    return list(dict.fromkeys(paths))


def score_text(successes: Mapping[str, int], photos: int, mean_norm: float) -> str:
    counts = ", ".join(f"type {kind.upper()} {number}/{photos}" for kind, number in successes.items())
    score = contest_score(sum(successes.values()), photos, mean_norm)
    return f"successes: {counts}\nmean norm: {mean_norm:.4e}\nscore: {score:.3f}"


class Summary(NamedTuple):
    path: Path
    photos: int
    norms: dict[str, list[float]]  # of the successes, by type
    mean_norm: float
    improved: int  # answers that are better than in any zip that the run started from
    complete: bool  # every photo was attacked, and nothing interrupted the run
    passes: float
    seconds: float
    device: str  # at the end of the run

    @property
    def successes(self) -> dict[str, int]:
        return {kind: len(norms) for kind, norms in self.norms.items()}

    @property
    def score(self) -> float:
        return contest_score(sum(self.successes.values()), self.photos, self.mean_norm)

    def __str__(self) -> str:
        score = score_text(self.successes, self.photos, self.mean_norm)
        typical = ", ".join(f"type {kind.upper()} {median(norms or [0]):.3f}" for kind, norms in self.norms.items())
        return f"wrote {self.path}\ndevice: {self.device}\n{score}\nmedian norm: {typical}\ntime: {self.seconds:.1f} s"


def see_through(run: Run, starts: Sequence[Path], settings: Settings, saver: Saver, status: Status) -> None:
    """From the starts to the last save. The first moment at which every photo has an answer is saved at once."""
    saved_whole = False

    def meanwhile() -> None:
        nonlocal saved_whole
        status.update(run.describe)
        first_whole = not saved_whole and all(task.reached or task.fault for task in run.tasks)
        saved_whole |= first_whole
        if run.clock.left() > saver.seconds:  # else the last save is near
            saver.now_and_then(now=first_whole)

    run.read_all(starts, lambda: status.update(run.describe))
    if settings.method == "ddn":
        run_ddn(run, meanwhile, **settings.ddn_recipe())
    else:
        with convolutions_in("ieee"):
            run_rounds(run.tasks, run.play, run.crew, meanwhile)
    status.clear()
    saver.save()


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

    total = len(photos) + len(faults)
    limit = settings.time_limit or max(LEAST_SECONDS, SECONDS_A_PHOTO * total)
    zip_seconds = sum(len(KINDS) * torch.float32.itemsize * math.prod(p.shape) for p in photos) / ZIP_BYTES_A_SECOND
    clock = Clock()
    team = Team(out, clock)
    reserve = EXIT_SECONDS + team.size * zip_seconds + TORCHRUN_SECONDS * ("WORLD_SIZE" in os.environ)
    clock.deadline = started + (1 - LIMIT_SHARE) * limit - reserve
    with stop_on_signals(clock), team, Crew(device, clock) as crew:
        starts = find_starts(out, settings)
        if not settings.quiet:
            say(f"solving on {crew.engines[0]}")
        run = Run(photos[team.rank :: team.size], settings.effort or "best", models, crew)
        saver = Saver(partial(run.save, out, settings.comment(), team), zip_seconds)
        see_through(run, starts, settings, saver, Status(settings.quiet or team.rank > 0))
        tallies = team.gather(run.tally())

    tally = {name: [value for theirs in tallies for value in theirs[name]] for name in tallies[0]}
    missed = len(run.pairs if team.rank > 0 else photos) - len(tally["reached"])
    summary = Summary(
        path=out,
        photos=total,
        norms={kind: tally[kind] for kind in KINDS},
        mean_norm=math.fsum(tally["costs"]) / total,
        improved=len(tally["improved"]),
        complete=not (faults or missed or clock.interrupted),
        passes=clock.passes,
        seconds=time.monotonic() - started,
        device=str(crew.engines[0]),
    )
    if team.rank == 0:
        if missed:
            carried = "; the zip keeps what it held for them, which the score may leave out" * (out in starts)
            say(f"warning: {missed} of {total} photos were not reached, for one type or both{carried}")
        if starts:
            _, worth = best_prefix(sorted(tally["starts"]), total)
            show(f"started from {', '.join(map(str, starts))}: {len(tally['starts'])} answers, worth {worth:.3f}")
            show(f"improved: {summary.improved} of {len(KINDS) * total} answers")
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
    more = "another zip to take answers from; repeatable. The output, if it is there, is always a start"
    parser.add_argument("--from", dest="start_from", action="append", default=[], metavar="ZIP", help=more)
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
