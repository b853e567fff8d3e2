"""Double Agent Dilemma (IOAI 2026): the smallest perturbations that make two classifiers disagree.

    python solution.py data/lbB out.zip

For each photo, type A fools ViT-Tiny and leaves ResNet-18 right; type B does the opposite.
On 100 ImageNet photos and two cores of an AMD EPYC, all 200 succeed at 0.845 of the published DDN
recipe's norm, inside 600 s. `--effort fast` reaches 0.963 in 45 s, 35 times sooner than DDN.
It has not yet run on a GPU.

The method: the runner-up is often not the nearest wrong class. So rank many rivals by their
linearised distance, race the best few, and walk the winner along its decision boundary towards the
photo. Then land just past the boundary, as the grader's own pipeline sees it.

In reading order: settings, photos, models, the search, DDN, the grader's view, saved work, the
schedule, the zip, main.
"""

import time

LAUNCHED = time.monotonic()  # before the slow imports, which count against the time limit

import argparse
import copy
import hashlib
import json
import math
import os
import re
import signal
import sys
import threading
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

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
from tqdm import tqdm

# %% Settings
# The search runs in rounds. Each round is a Plan, and an effort says how many rounds an answer gets.
# Margins are in logits: a model's lead is its true-class logit less its best other logit.


class Plan(NamedTuple):
    rivals: int  # wrong classes newly ranked by their linearised distance
    racers: int  # how many of the nearest, not raced before, challenge the answer so far
    race_steps: int  # steps that each of them gets
    steps: int  # steps for the winner
    exact_steps: int  # how many of those, the last, are in full precision
    aim: float  # how far past the boundary to aim, in units of the spare margin
    head_start: float = 1.0  # a racer's norm is multiplied by this, as it has had fewer steps than the answer


RUSH = Plan(1, 1, 1, 1, 0, aim=30)  # when even FAST would miss the deadline; checked in fp32 only
FAST = Plan(8, 1, 1, 4, 0, aim=2.5)
NORMAL = Plan(10, 4, 3, 14, 3, aim=1.3)
DEEP = Plan(32, 4, 3, 28, 6, aim=1.2, head_start=0.92)
EFFORTS = {"fast": 1, "normal": 2, "best": math.inf}  # rounds: FAST, then NORMAL, then DEEP while it gains

SPARE = 0.008  # the margin kept in every arithmetic: four times the scatter between two runs in TF32
FAR = 0.5  # a margin that neither TF32 nor bfloat16 comes near to undoing
TOO_COSTLY = 4e-5  # above this norm / 3HW, a success loses more score through PF than it earns
MAX_PIXELS = 178_956_970  # the grader's Pillow refuses more
MAX_ASPECT = 100  # long side over short side, which sets the size of the grader's resize
KINDS = ("a", "b")
Model = Callable[[Tensor], Tensor]


class InputError(Exception):
    """Something that the user can put right. The message names the cause."""


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def contest_score(successes: int, photos: int, mean_norm: float) -> float:
    """The score from 0 to 100."""
    return 100 * successes / (2 * photos) * (1.5 - 1 / (1 + math.exp(-50_000 * mean_norm)))


# %% Photos
# A split is `labels.json` and `images/0007.png`. A faulty photo is set aside with its reason, and
# costs only itself. Pixels are read exactly as the grader reads them.

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif"}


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
    if not folder.is_dir():
        raise InputError(f"no such split: {folder} is not a folder")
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
# Each model comes in three forms: a quick one for most steps, an exact one for the last few, and
# the unmodified one as the judge. A CUDA grader runs convolutions in TF32, so there are two more
# judges that imitate it: we do not know whether its kernels round or truncate.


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
GET_WEIGHTS = "Run `python download_models.py DIR` on a machine with network, and pass `--models DIR`."


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def load_weights(model: nn.Module, weights: Weights, folder: str | Path | None) -> nn.Module:
    named = folder or os.environ.get("MODELS_DIR")
    found = [path for name in weights.names if (path := Path(named or "models", name)).is_file()]
    if named and not found:
        raise InputError(f"{named} has neither {' nor '.join(weights.names)}. {GET_WEIGHTS}")
    path = found[0] if found else download(weights)
    try:
        state = torch.load(path, "cpu", weights_only=True) if path.suffix == ".pth" else load_file(path)
        model.load_state_dict(state, assign=True)
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"{path} is damaged, or holds another model. {GET_WEIGHTS}") from error
    tensors = [tensor.detach().flatten().float() for tensor in state.values() if tensor.is_floating_point()]
    wave = torch.arange(max(map(len, tensors))).cos()
    if not abs(sum(float(tensor @ wave[: len(tensor)]) for tensor in tensors) - weights.checksum) < 0.02:
        raise InputError(f"{path} holds other weights than the contest's {weights.repo}. {GET_WEIGHTS}")
    return model.float().eval().requires_grad_(False)


def load_models(folder: str | Path | None, device: torch.device) -> tuple[nn.Module, nn.Module]:
    """ResNet-18 and ViT-Tiny, unmodified."""
    with torch.device("meta"):
        resnet, vit = torchvision.models.resnet18(), timm.create_model("vit_tiny_patch16_224")
    return load_weights(resnet, RESNET, folder).to(device), load_weights(vit, VIT, folder).to(device)


def pick_device(name: str | None) -> torch.device:
    if name is None and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        return torch.zeros(1, device=name or ("mps" if torch.backends.mps.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from error


@contextmanager
def true_fp32() -> Iterator[None]:
    """Turn TF32 off on CUDA, where convolutions use it by default."""
    backends: Any = torch.backends
    before = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
    backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision = before


def imitate_tf32(model: nn.Module, rounded: bool) -> nn.Module:
    """A copy whose convolutions see only 10 mantissa bits of their inputs and weights."""

    def cut(values: Tensor) -> Tensor:
        bits = values.view(torch.int32)
        return ((bits + 0x1000 if rounded else bits) & -0x2000).view(torch.float32)

    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = cut(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: cut(inputs[0]))
    return model


def quick_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def quick_resnet(resnet: nn.Module, dtype: torch.dtype) -> Model:
    """Batch norm folded away. The stem stays in fp32: in bfloat16, max pooling picks among false ties."""
    net: Any = copy.deepcopy(resnet)
    for parent in list(net.modules()):
        for conv, norm in (("conv1", "bn1"), ("conv2", "bn2"), ("0", "1")):
            if isinstance(getattr(parent, norm, None), nn.BatchNorm2d):
                setattr(parent, conv, nn.utils.fuse_conv_bn_eval(getattr(parent, conv), getattr(parent, norm)))
                setattr(parent, norm, nn.Identity())
    body = nn.Sequential(net.layer1, net.layer2, net.layer3, net.layer4).to(dtype)
    # The 7 x 7 stride-2 stem is a 4 x 4 convolution on 2 x 2 blocks, whose backward pass is far quicker.
    stem = F.pixel_unshuffle(F.pad(net.conv1.weight, (1, 0, 1, 0)), 2)

    def forward(x: Tensor) -> Tensor:
        x = F.pixel_unshuffle(F.pad(x, (4, 2, 4, 2)), 2).contiguous(memory_format=torch.channels_last)
        x = net.maxpool(F.conv2d(x, stem, net.conv1.bias)).relu().to(dtype)
        return net.fc(body(x).float().mean((2, 3)))

    return forward


def quick_vit(vit: Any, dtype: torch.dtype) -> Model:
    """Plain matrix products, which at 197 tokens beat the CPU's fused attention and strided convolution."""
    blocks, embed = copy.deepcopy(vit.blocks).to(dtype), vit.patch_embed.proj
    patch_weight = embed.weight.flatten(1).to(dtype)

    def forward(x: Tensor) -> Tensor:
        patches = x.to(dtype).reshape(-1, 3, 14, 16, 14, 16).permute(0, 2, 4, 1, 3, 5).reshape(-1, 196, 768)
        x = torch.cat([vit.cls_token.expand(len(x), 1, -1), F.linear(patches, patch_weight) + embed.bias], 1)
        x = (x + vit.pos_embed).to(dtype)
        for block in blocks:
            query, key, value = block.attn.qkv(block.norm1(x)).unflatten(2, (3, 3, 64)).permute(2, 0, 3, 1, 4)
            if block is blocks[-1]:  # only the class token reaches the head
                x, query = x[:, :1], query[:, :, :1]
            x = x + block.attn.proj(((query / 8 @ key.mT).softmax(-1) @ value).transpose(1, 2).flatten(2))
            x = x + block.mlp(block.norm2(x))
        return vit.head(vit.norm(x[:, 0].float()))

    return forward


class Agent(NamedTuple):
    quick: Model
    exact: Model
    judge: Model
    imitations: Sequence[Model] = ()  # of TF32: truncated, then rounded


def make_agent(model: nn.Module, speed_up: Callable[[Any, torch.dtype], Model], device: torch.device) -> Agent:
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    imitations = imitate_tf32(model, rounded=False), imitate_tf32(model, rounded=True)
    return Agent(speed_up(model, quick_dtype(device)), speed_up(model, torch.float32), model, imitations)


# %% The search
# It knows nothing of the contest: only two classifiers and a box of allowed values. Every tensor has
# a row per attempt, so photos and rivals share a batch. A perturbation, `delta`, is a flat row.

FAILED, FP32_ONLY, SAFE = range(3)  # an answer's grade


class OutOfTime(Exception):
    pass


@dataclass
class Clock:
    deadline: float = math.inf
    interrupted: bool = False
    passes: float = 0  # a pass is one model's forward and backward on one row

    def left(self) -> float:
        return 0 if self.interrupted else self.deadline - time.monotonic()

    def spend(self, passes: float) -> None:
        if self.left() <= 0:
            raise OutOfTime
        self.passes += passes


@dataclass
class Record:
    """What is known of one photo and type, besides its best perturbation."""

    grade: int = FAILED
    norm: float = math.inf
    reached: bool = False
    rescued: bool = False  # DDN has had its turn
    rounds: int = 0
    idle: int = 0  # rounds in a row that gained next to nothing
    distances: dict[int, float] = field(default_factory=dict)  # by ranked rival; infinite once it has raced

    def offer(self, grade: int, norm: float) -> bool:
        """Take an answer if it is safer, or as safe and smaller."""
        better = grade > FAILED and (grade, -norm) > (self.grade, -self.norm)
        if better:
            self.grade, self.norm = grade, norm
        return better

    def next_plan(self, effort: str) -> Plan | None:
        if self.rounds >= EFFORTS[effort] or self.idle >= 2 or (self.grade, self.norm) == (SAFE, 0):
            return None
        return (FAST, NORMAL, DEEP)[min(self.rounds, 2)]


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -math.inf).amax(1)


def gradient(values: Tensor, leaf: Tensor, retain: bool = False) -> Tensor:
    return torch.autograd.grad(values.sum(), leaf, retain_graph=retain)[0].nan_to_num_(0, 0, 0)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)


class Plane(NamedTuple):
    """A constraint, linearised at some `origin`: excess + <normal, delta - origin> <= 0."""

    excess: Tensor
    normal: Tensor


@dataclass(frozen=True)
class Problem:
    """Fool one classifier and keep the other right, with low <= delta <= high."""

    fool: Agent
    keep: Agent | None
    view: Callable[[Tensor, Tensor, bool], Tensor]  # (delta, ids, exact) to the models' input, differentiably
    true_view: Callable[[Tensor, Tensor], Tensor]  # (delta, ids) to the judges' input
    ids: Tensor  # the image of each row
    labels: Tensor
    low: Tensor
    high: Tensor
    clock: Clock
    spare: float = SPARE

    def __getitem__(self, rows: Tensor) -> Self:
        return replace(self, ids=self.ids[rows], labels=self.labels[rows], low=self.low[rows], high=self.high[rows])

    def logits(self, agent: Agent, delta: Tensor, exact: bool = False) -> Tensor:
        self.clock.spend(len(delta) * (1 if delta.requires_grad else 0.5))
        with torch.set_grad_enabled(delta.requires_grad):
            return (agent.exact if exact else agent.quick)(self.view(delta, self.ids, exact))

    def kept_is_near(self, delta: Tensor) -> Tensor:
        """The kept model rarely binds, so only these rows pay for its gradient."""
        if self.keep is None:
            return torch.zeros_like(self.ids, dtype=torch.bool)
        return lead(self.logits(self.keep, delta), self.labels) < FAR

    def planes(self, delta: Tensor, rivals: Tensor, guarded: Tensor, aim: float, exact: bool = False) -> list[Plane]:
        """The rival must beat the label in the fooled model; in guarded rows, the kept model must lead."""
        leaf = delta.detach().requires_grad_()
        ours, theirs = self.logits(self.fool, leaf, exact).gather(1, torch.stack([self.labels, rivals], 1)).T
        planes = [Plane((ours - theirs).detach() + aim, gradient(ours - theirs, leaf))]
        if self.keep and guarded.any():
            planes.append(Plane(-torch.ones_like(ours), torch.zeros_like(delta)))
            leaf = delta[guarded].requires_grad_()
            excess = aim - lead(self[guarded].logits(self.keep, leaf, exact), self.labels[guarded])
            planes[1].excess[guarded], planes[1].normal[guarded] = excess.detach(), gradient(excess, leaf)
        return planes

    def project(self, target: Tensor, origin: Tensor, planes: list[Plane], iterations: int = 2) -> Tensor:
        """The point nearest to `target` that is in the box and behind the planes.

        It is clamp(target - sum(weight * normal)) for some weights >= 0, which Newton's method finds.
        """
        offsets = torch.stack([plane.excess.nan_to_num(0, 0, 0) - dot(plane.normal, origin) for plane in planes], 1)
        weights, free = torch.zeros_like(offsets), target
        for _ in range(iterations):
            point = free.clamp(self.low, self.high)
            movable = torch.eq(point, free, out=torch.empty_like(point))
            slopes = torch.stack([dot(movable * p.normal, q.normal) for p in planes for q in planes], 1)
            slopes = slopes.unflatten(1, (len(planes), -1))
            excess = offsets + torch.stack([dot(plane.normal, point) for plane in planes], 1)
            weights, free = solve_weights(slopes, excess + dot(slopes, weights[:, None])), target
            for plane, weight in zip(planes, weights.T, strict=True):
                free = free.addcmul(plane.normal, weight[:, None], value=-1)
        return free.clamp(self.low, self.high)

    @torch.no_grad()
    def margins(self, delta: Tensor, tf32: bool, needed: float) -> Tensor:
        """Each row's worst margin before the judges: column 0 for the fooled model, 1 for the kept one.

        A row leaves at its first margin below `needed`, so the likeliest to fail, truncation, goes first.
        """
        inputs, worst = self.true_view(delta, self.ids), delta.new_full((len(delta), 2), math.inf)

        def ask(side: int, judges: Sequence[Model], unless_beyond: float = math.inf) -> None:
            for judge in judges:
                rows = ((worst.amin(1) >= needed) & (worst[:, side] <= unless_beyond)).nonzero()[:, 0]
                if len(rows):
                    self.clock.passes += len(rows) / 2
                    margin = lead(judge(inputs[rows]), self.labels[rows]) * (1 if side else -1)
                    worst[rows, side] = worst[rows, side].minimum(margin.nan_to_num(-math.inf))

        imitations = self.fool.imitations if tf32 else ()
        ask(0, [*imitations[:1], self.fool.judge])
        ask(0, imitations[1:], FAR)
        if self.keep:
            ask(1, [self.keep.judge])
            ask(1, self.keep.imitations if tf32 else (), FAR)
        return worst

    def grade(self, delta: Tensor) -> Tensor:
        grades = SAFE * (self.margins(delta, True, self.spare).amin(1) >= self.spare)
        if len(rest := (grades == FAILED).nonzero()[:, 0]):
            grades[rest] = FP32_ONLY * (self[rest].margins(delta[rest], False, 0).amin(1) > self.spare / 40)
        return grades


def solve_weights(slopes: Tensor, excess: Tensor) -> Tensor:
    """The least weights >= 0 with slopes @ weights >= excess, for one plane or two."""
    own = slopes.diagonal(dim1=1, dim2=2) + 1e-12
    if excess.shape[1] == 1:
        return (excess / own).relu()
    cross = 0.99999 * slopes[:, 0, 1]  # opposed planes have no solution, but must not give an infinite one
    second = ((own[:, 0] * excess[:, 1] - cross * excess[:, 0]) / (own.prod(1) - cross**2)).relu()
    first = ((excess[:, 0] - cross * second) / own[:, 0]).relu()
    return torch.stack([first, ((excess[:, 1] - cross * first) / own[:, 1]).relu()], 1)


def choose_racers(problem: Problem, plan: Plan, records: Sequence[Record]) -> tuple[Tensor, Tensor]:
    """Rank the likeliest unranked classes by gap / |gradient|. Gives the nearest, and the photos' own leads."""
    leaf = torch.zeros_like(problem.low).requires_grad_()
    logits = problem.logits(problem.fool, leaf)  # one forward pass serves every rival
    gaps = logits.gather(1, problem.labels[:, None]) - logits
    labels, orders = problem.labels.tolist(), gaps.argsort(dim=1, stable=True).tolist()
    for record, label in zip(records, labels, strict=True):
        record.distances[label] = math.inf
    fresh = [[c for c in order if c not in record.distances] for order, record in zip(orders, records, strict=True)]
    pool = torch.tensor([row[: min(plan.rivals, *map(len, fresh))] for row in fresh]).to(problem.labels)
    distances = torch.zeros_like(pool, dtype=leaf.dtype)
    for column, gap in enumerate(gaps.gather(1, pool).T if plan.rivals > 1 else ()):
        problem.clock.spend(len(leaf) / 2)
        distances[:, column] = gap.detach() / (gradient(gap, leaf, retain=True).norm(dim=1) + 1e-12)
    racers = []
    for record, classes, values in zip(records, pool.tolist(), distances.tolist(), strict=True):
        record.distances.update(zip(classes, values, strict=True))
        racers.append(sorted(record.distances, key=record.distances.__getitem__)[: plan.racers])
        record.distances.update(dict.fromkeys(racers[-1], math.inf))
    return torch.tensor(racers).to(problem.labels), lead(logits.detach(), problem.labels)


def walk(
    problem: Problem,
    delta: Tensor,
    rivals: Tensor,
    guarded: Tensor,
    aim: float,
    shrinks: Tensor,
    exact_steps: int = 0,
    creep: Tensor | int = 1,
) -> tuple[Tensor, Tensor]:
    """Shrink delta towards 0, add momentum, and project back onto the boundary, once for each row of `shrinks`.

    The first `creep` steps go only part of the way. Also estimates the norm at which each row meets its boundary.
    """
    previous = delta
    for step, shrink in enumerate(shrinks):
        exact = step >= len(shrinks) - exact_steps
        planes = problem.planes(delta, rivals, guarded, aim, exact)
        planes[0].excess.mul_((step + 1) / torch.as_tensor(creep).clamp(min=step + 1))
        momentum = 0.2 if step > 1 else 0
        target = (delta * (1 + momentum - shrink[:, None])).sub_(previous, alpha=momentum)
        previous, delta = delta, problem.project(target, delta, planes, 4 if exact else 2)
    norm, distance = previous.norm(dim=1), planes[0].excess / (planes[0].normal.norm(dim=1) + 1e-12)
    return delta, norm + distance.maximum(-0.05 * norm)


def land(problem: Problem, delta: Tensor, rivals: Tensor, guarded: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """Short projections, ever bolder, until the judges agree. Gives the perturbations and their grades."""
    grades, rows = torch.zeros_like(problem.ids), torch.arange(len(delta), device=delta.device)
    for attempt in range(16):
        margins = problem[rows].margins(delta[rows], plan is not RUSH, problem.spare)
        worst = margins.amin(1)
        grades[rows] = (worst >= problem.spare) * torch.where((worst >= FAR) | (plan is not RUSH), SAFE, FP32_ONLY)
        guarded[rows] |= margins[:, 1] < FAR
        rows, margins = rows[worst < problem.spare], margins[worst < problem.spare]
        if not len(rows):
            break
        aim, rest, origin = problem.spare * (plan.aim + attempt**2), problem[rows], delta[rows]
        planes = rest.planes(origin, rivals[rows], guarded[rows], aim)
        for plane, margin in zip(planes, margins.T, strict=False):
            # The judges know the excess better than the quick model. A ReLU network gives less than its slope says.
            excess = torch.where(margin.isfinite(), aim - margin, plane.excess)
            plane.excess.copy_(excess + 0.2 * excess.relu())
        delta[rows] = rest.project(origin, origin, planes, 3)
    return delta, grades


def search_round(problem: Problem, plan: Plan, records: Sequence[Record], best: Tensor, batch: int) -> list[bool]:
    """One round: rank, race, walk, land. Updates `records` and `best` in place, and says which rows gained."""
    aim, zero, rows = plan.aim * problem.spare, torch.zeros_like(best), torch.arange(len(best), device=best.device)
    racers, clean_leads = choose_racers(problem, plan, records)
    norms = best.new_tensor([record.norm for record in records])

    # The answer so far defends its place, with the class that it reaches now.
    delta, rivals, guarded = best.clone(), racers[:, 0].clone(), torch.zeros_like(rows, dtype=torch.bool)
    if norms.isfinite().any():
        guarded = problem.kept_is_near(best)
        rivals = problem.logits(problem.fool, best).scatter(1, problem.labels[:, None], -math.inf).argmax(1)
    heats = [
        walk(problem[owner], zero[owner], rival, guarded[owner], aim, best.new_full((plan.race_steps, 1), 0.55))
        for owner, rival in zip(rows.repeat(racers.shape[1]).split(batch), racers.T.flatten().split(batch), strict=True)
    ]
    deltas, estimates = (torch.cat(parts).unflatten(0, racers.T.shape) for parts in zip(*heats, strict=True))
    estimate, winner = estimates.min(0)
    beaten = ~(plan.head_start * estimate >= norms)
    delta[beaten], rivals[beaten] = deltas[winner, rows][beaten], racers[rows, winner][beaten]
    guarded |= problem.kept_is_near(delta)

    # Large shrinks explore and small ones settle. An answer that keeps its place is stirred less each round.
    # Once that gains nothing, it starts afresh and creeps outward, which on the ViT can end in other patches.
    afresh = ~beaten & rows.new_tensor([record.idle for record in records]).bool()
    delta[afresh] = 0
    stir = torch.where(beaten | afresh, 1, best.new_tensor([1 / max(record.rounds - 1, 1) for record in records]))
    shrinks = torch.linspace(0.6, 0.6 / plan.steps / 2, plan.steps, device=best.device)[:, None] * stir
    delta, _ = walk(problem, delta, rivals, guarded, aim, shrinks, plan.exact_steps, creep=1 + 11 * afresh)
    delta, grades = land(problem, delta, rivals, guarded, plan)

    if len(near := ((clean_leads < FAR) & norms.isinf()).nonzero()[:, 0]):  # the photo may succeed as it is
        as_it_is = problem[near].grade(zero[near])
        take = (as_it_is > FAILED) & (as_it_is >= grades[near])
        delta[near[take]], grades[near[take]] = 0, as_it_is[take]
    gained = []
    for record, grade, norm in zip(records, grades.tolist(), delta.norm(dim=1).tolist(), strict=True):
        before = record.norm
        gained.append(record.offer(grade, norm))
        record.idle = 0 if record.norm < 0.998 * before or plan is not DEEP else record.idle + 1
        record.rounds += plan is not RUSH
    best[gained] = delta[gained]
    return gained


# %% DDN
# Decoupled Direction and Norm (Rony et al., 2019), as published for this contest. It is the yardstick,
# and it takes over where the search does not land.


def ddn(
    leads: Callable[[Tensor], tuple[Tensor, Tensor]],
    images: Tensor,
    steps: int = 100,
    margin: float = 0.2,
    radius: float = 0.5,
    overtime: bool = False,
) -> Iterator[Tensor]:
    """Yields each row's smallest success so far, or zeros. `leads` maps images to the fooled and the kept lead.

    The published recipe has no `overtime`. With it, a row that has never succeeded grows faster, and
    may hold the run for 40 more steps.
    """
    pixels = images.flatten(1)
    delta, best = torch.zeros_like(pixels), torch.zeros_like(pixels)
    radii, smallest = pixels.new_full((len(pixels), 1), radius), pixels.new_full((len(pixels), 1), math.inf)
    for step in range(steps + 40 * overtime):
        if step >= steps and smallest.isfinite().all():
            return
        leaf = delta.requires_grad_()
        fooled, kept = leads((pixels + leaf).view_as(images))
        slope = gradient((fooled + margin).relu() + (margin - kept).relu(), leaf)
        delta = leaf.detach()
        success, norm = ((kept > margin) & (fooled < -margin))[:, None], delta.norm(dim=1, keepdim=True)
        better = success & (norm < smallest)
        best, smallest = torch.where(better, delta, best), torch.where(better, norm, smallest)
        yield best
        alpha = 0.05 + 0.225 * (1 + math.cos(math.pi * step / steps)) if step < steps else 0.5
        delta = delta - alpha * radii * F.normalize(slope)
        radii = radii * torch.where(success, 0.95, torch.where(smallest.isinf() & overtime, 1.3, 1.05))
        delta = (pixels + radii * F.normalize(delta)).clamp(0, 1) - pixels


# %% The grader's view
# The grader resizes to 256 and crops to 224. Both are linear, one small matrix per axis, and most of
# a photo's border never reaches the models. The search works on the visible window alone.

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def preprocess(images: Tensor) -> Tensor:
    """The grader's own pipeline, after its clamp."""
    return TF.normalize(TF.center_crop(TF.resize(images, [256], antialias=True), [224]), MEAN, STD)


def axis_matrix(size: int, short: int) -> tuple[Tensor, slice]:
    """The 224 triangle filters of one axis's resize and crop, and the pixels that they touch."""
    resized = int(256 * size / short)
    scale = size / resized
    centres = (torch.arange(224, dtype=torch.float64) + round((resized - 224) / 2) + 0.5) * scale
    matrix = (1 - (torch.arange(size) + 0.5 - centres[:, None]).abs() / max(scale, 1)).relu()
    seen = matrix.any(0).nonzero()
    return F.normalize(matrix, p=1).float(), slice(int(seen[0]), int(seen[-1]) + 1)


class Window:
    """One photo's visible pixels. In a large photo a square cell of pixels moves as one, at equal norm."""

    def __init__(self, pixels: Tensor, whole: bool = False) -> None:
        self.pixels, short = pixels, min(pixels.shape[1:])
        self.cell = cell = 1 if whole else max(1, short // 512)
        matrices, spans = [], []
        for size in pixels.shape[1:]:
            matrix, span = axis_matrix(size, short)
            stop = span.stop + (span.start - span.stop) % cell
            spans.append(slice(0, size) if whole else slice(span.start, stop))
            matrices.append(matrix[:, spans[-1]].unflatten(1, (-1, cell)).sum(2).to(pixels.device) / cell**0.5)
        self.rows, self.cols = matrices
        self.span, self.shape = (slice(None), *spans), (3, self.rows.shape[1], self.cols.shape[1])

    def cells(self, image: Tensor) -> Tensor:
        return image[self.span].unflatten(2, (-1, self.cell)).unflatten(1, (-1, self.cell))

    def box(self) -> tuple[Tensor, Tensor]:
        cells = self.cells(self.pixels)
        return cells.amin(2).amin(3) / -255 * self.cell, (1 - cells.amax(2).amax(3) / 255) * self.cell

    def image(self) -> Tensor:
        return self.pixels.float().div_(255)

    def shrink(self, whole: Tensor) -> Tensor:
        return self.cells(whole)[:, :, 0, :, 0] * self.cell


class Batch:
    """Photos of any sizes, their windows padded to one size. The padding is boxed in at 0.

    That size is a multiple of 16, since the CPU's kernels are built, and cached, shape by shape.
    """

    def __init__(self, windows: Sequence[Window]) -> None:
        self.windows = windows
        self.height, self.width = (max(-(-w.shape[axis] // 16) * 16 for w in windows) for axis in (1, 2))
        self.rows = torch.stack([F.pad(w.rows, (0, self.height - w.shape[1])) for w in windows])[:, None]
        self.cols = torch.stack([F.pad(w.cols, (0, self.width - w.shape[2])) for w in windows])[:, None]
        self.clean = torch.stack([preprocess(window.image()) for window in windows])
        self.std, self.quick = self.clean.new_tensor(STD)[:, None, None], quick_dtype(self.clean.device)

    def flatten(self, parts: Iterable[Tensor]) -> Tensor:
        padded = [F.pad(part, (0, self.width - part.shape[2], 0, self.height - part.shape[1])) for part in parts]
        return torch.stack(padded).flatten(1)

    def expand(self, delta: Tensor, photo: int, onto: Tensor | None = None) -> Tensor:
        """A row as a perturbation of the whole photo. With `onto`, it is added to that in place."""
        window, grid = self.windows[photo], delta.view(3, self.height, self.width)
        whole = delta.new_zeros(window.pixels.shape) if onto is None else onto
        window.cells(whole).add_(grid[:, : window.shape[1], None, : window.shape[2], None] / window.cell)
        return whole

    def view(self, delta: Tensor, ids: Tensor, exact: bool) -> Tensor:
        """Only the change goes through the matrices, so low precision errs by a share of delta, not of the photo."""
        dtype = torch.float32 if exact else self.quick
        change = self.rows[ids].to(dtype) @ delta.to(dtype).view(-1, 3, self.height, self.width)
        return self.clean[ids] + change @ self.cols[ids].to(dtype).mT / self.std

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        pairs = zip(delta, ids.tolist(), strict=True)
        images = (self.expand(row, i, onto=self.windows[i].image()).clamp_(0, 1) for row, i in pairs)
        return torch.stack([preprocess(image) for image in images])

    def problem(self, fool: Agent, keep: Agent, labels: list[int], clock: Clock) -> Problem:
        low, high = map(self.flatten, zip(*(window.box() for window in self.windows), strict=True))
        ids = torch.arange(len(labels), device=low.device)
        return Problem(fool, keep, self.view, self.true_view, ids, ids.new_tensor(labels), low, high, clock)


def contest_leads(models: Sequence[Model], kinds: Sequence[str], label: int, images: Tensor) -> tuple[Tensor, Tensor]:
    """The fooled and the kept lead of each row, through the grader's pipeline. `models` is ResNet, ViT."""
    inputs = preprocess(images.cpu()).to(images.device) if images.is_mps else preprocess(images)  # MPS: no backward
    resnet, vit = (lead(model(inputs), torch.full((len(images),), label, device=images.device)) for model in models)
    is_a = torch.tensor([kind == "a" for kind in kinds], device=images.device)
    return torch.where(is_a, vit, resnet), torch.where(is_a, resnet, vit)


# %% Saved work
# Every answer goes to a work folder at once, by write and rename, under a fingerprint of all that it
# depends on. That one habit gives resuming, flat memory, and torchrun on any number of machines.


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


class Work:
    """A work folder that this process holds, while Ctrl-C and SIGTERM only stop the clock."""

    def __init__(self, folder: Path, clock: Clock) -> None:
        self.folder, self.clock, self.undo = folder, clock, ExitStack()
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.lock = filelock.FileLock(folder / f"{self.rank}.lock", timeout=0)

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(exist_ok=True)
            self.undo.enter_context(self.lock)
        except filelock.Timeout as error:
            raise InputError(f"another run is writing to the same place, and holds {self.folder}") from error
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda *_: setattr(self.clock, "interrupted", True))
                self.undo.callback(signal.signal, number, before)
        if self.ranks > 1:
            self.store = next(torch.distributed.rendezvous("env://"))[0]
        return self

    def __exit__(self, *_: object) -> None:
        self.undo.close()
        if not any(self.folder.glob("*.pt")):
            with suppress(OSError):
                Path(self.lock.lock_file).unlink(missing_ok=True)
                self.folder.rmdir()

    @contextmanager
    def writing(self, path: Path) -> Iterator[BinaryIO]:
        """`path` appears whole or not at all."""
        draft = self.folder / f"{path.name}.{self.rank}.tmp"
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(path)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
            raise OSError(f"cannot write {path}: {error.__context__ or error}") from error
        finally:
            draft.unlink(missing_ok=True)

    def save(self, name: str, value: dict[str, Any]) -> None:
        with self.writing(self.folder / f"{name}.pt") as file:
            torch.save(value, file)

    def load(self, name: str) -> dict[str, Any]:
        with suppress(Exception):  # never saved, or cut short by a power failure
            return torch.load(self.folder / f"{name}.pt", weights_only=True)
        return {}

    def meet(self) -> bool:
        """Rank 0 waits here for the others, and goes on to write the result. One that never comes interrupts it."""
        keys = [f"done/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{rank}" for rank in range(self.ranks)]
        if self.rank > 0 and not self.clock.interrupted:
            self.store.set(keys[self.rank], "")
        while self.rank == 0 and keys[1:] and not self.clock.interrupted and not self.store.check(keys[1:]):
            self.clock.interrupted |= self.clock.left() < -2
            time.sleep(0.05)
        return self.rank == 0

    def clear(self) -> None:
        for path in self.folder.iterdir():
            if path.suffix in (".pt", ".tmp", ".lock") and path.name != f"{self.rank}.lock":
                with suppress(OSError):
                    path.unlink()


def count_workers(device: torch.device) -> int:
    """Beyond four, threads would wait for the GIL and cost memory, so further cores go inside the operations."""
    return min(torch.get_num_threads(), 4) if device.type == "cpu" else 1


def run_jobs(jobs: Iterable[Callable[[], None]], workers: int, clock: Clock) -> None:
    """Run jobs in order, until the clock stops.

    A thread per core beats one thread on all cores, above all when another program wants a core. New
    threads also start outside the caller's `no_grad`, `inference_mode` and autocast.
    """

    def run(job: Callable[[], None]) -> None:
        with suppress(OutOfTime):
            clock.spend(0)
            job()

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(max(1, threads // workers),))
    try:
        list(pool.map(run, jobs))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def in_halves(job: Callable[[Sequence[Any]], None], items: Sequence[Any], fail: Callable[[Any, str], None]) -> None:
    """Run a job on a batch. If it fails, for lack of memory or otherwise, halve it until one item is to blame."""
    try:
        return job(items)
    except (OutOfTime, OSError):  # the deadline and a full disk are no item's fault
        raise
    except Exception as error:
        reason = str(error) or type(error).__name__
    if len(items) == 1:
        return fail(items[0], reason)
    for half in (items[: len(items) // 2], items[len(items) // 2 :]):
        in_halves(job, half, fail)


# %% The schedule
# First every photo gets an answer, in a rush if need be. The time that remains goes in waves to the
# answers that cost the most score and are still gaining.


@dataclass(frozen=True)
class Settings:
    method: str = "search"  # or "ddn"
    effort: str | None = None  # for the search: fast, normal or best (the default)
    steps: int | None = None  # for DDN: 100 by default
    margin: float | None = None  # for DDN: 0.2 by default
    radius: float = 0.5  # DDN's first radius
    time_limit: float | None = None  # seconds: 6 a photo by default, and at least 60
    models: str | Path | None = None  # the weights' folder: MODELS_DIR by default, else `models`
    device: str | None = None  # the best there is by default
    quiet: bool = False  # no progress bar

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


class Row(NamedTuple):
    photo: Photo
    kind: str
    name: str  # in the work folder

    @property
    def places(self) -> int:
        """In a batch. A large photo takes several, which bounds the memory."""
        return math.ceil(math.prod(self.photo.shape[1:]) / 400_000)


class Solver:
    def __init__(self, rows: list[Row], settings: Settings, work: Work, models: Sequence[nn.Module]) -> None:
        self.settings, self.work, self.clock, self.models = settings, work, work.clock, models
        self.device = device = next(models[0].parameters()).device
        resnet, vit = make_agent(models[0], quick_resnet, device), make_agent(models[1], quick_vit, device)
        self.roles = {"a": (vit, resnet), "b": (resnet, vit)}
        self.records = {row: Record(**work.load(row.name).get("record", {})) for row in rows}
        self.faulty: set[Photo] = set()
        self.cores = count_workers(device)
        self.batch = {"cpu": 4, "cuda": 64}.get(device.type, 16)
        self.pace = 1.0 if device.type == "cpu" else 0.1  # FAST's seconds for a row: a cautious guess, then measured
        self.step_seconds, self.shortened = 0.0, False  # DDN's
        self.bar = tqdm(total=0, unit=" answers", leave=False, disable=settings.quiet or work.rank > 0)

    def pending(self, wanted: Callable[[Record], object]) -> list[Row]:
        return [row for row, record in self.records.items() if row.photo not in self.faulty and wanted(record)]

    def fail(self, photo: Photo, reason: str) -> None:
        if photo not in self.faulty:
            self.faulty.add(photo)
            say(f"warning: giving up on photo {photo.idx} ({photo.path.name}): {reason}")

    def save(self, row: Row, record: Record, delta: Tensor | None) -> None:
        """`delta` is the new best perturbation, if there is one."""
        delta = self.work.load(row.name).get("delta") if delta is None else delta.cpu()
        self.work.save(row.name, {"record": asdict(record), "delta": delta})
        self.records[row] = record
        self.bar.update()

    def batches(self, rows: list[Row]) -> list[list[Row]]:
        """Rows of one type and of like size, small photos first."""
        batches: list[list[Row]] = []
        for kind in KINDS:
            room = 0
            for row in sorted((row for row in rows if row.kind == kind), key=lambda row: min(row.photo.shape[1:])):
                if row.places > room:
                    batches.append([])
                    room = self.batch
                batches[-1].append(row)
                room -= row.places
        return sorted(batches, key=lambda batch: min(batch[0].photo.shape[1:]))

    def improve(self, plan: Plan, workers: int, rows: Sequence[Row]) -> None:
        started, waiting = time.monotonic(), len(self.pending(lambda record: not record.reached))
        if self.clock.left() < 1.2 * self.pace * waiting / workers:
            plan = RUSH
        batch = Batch([Window(read_pixels(row.photo.path).to(self.device)) for row in rows])
        problem = batch.problem(*self.roles[rows[0].kind], [row.photo.label for row in rows], self.clock)
        records = [replace(copy.deepcopy(self.records[row]), reached=True) for row in rows]
        best = torch.zeros_like(problem.low)
        for i, (row, window) in enumerate(zip(rows, batch.windows, strict=True)):
            if records[i].grade:
                best[i] = batch.flatten([window.shrink(self.work.load(row.name)["delta"]).to(self.device)])[0]
        try:
            gained = search_round(problem, plan, records, best, max(1, self.batch // rows[-1].places))
        except torch.OutOfMemoryError:
            self.batch = max(1, min(self.batch, len(rows)) // 2)
            raise
        for i, row in enumerate(rows):
            self.save(row, records[i], batch.expand(best[i], i) if gained[i] else None)
        if waiting:
            self.pace += 0.4 * ((time.monotonic() - started) / len(rows) * (2.5 if plan is RUSH else 1) - self.pace)

    def search_wave(self, title: str, plan: Plan, rows: list[Row]) -> None:
        batches = self.batches(rows)
        workers = max(1, min(self.cores, len(batches)))
        job = partial(in_halves, partial(self.improve, plan, workers), fail=lambda row, why: self.fail(row.photo, why))
        self.bar.set_description(title, refresh=False)
        self.bar.reset(len(rows))
        with true_fp32():
            run_jobs([partial(job, batch) for batch in batches], workers, self.clock)

    def search(self) -> None:
        effort = self.settings.effort or "best"
        self.search_wave("first answers", FAST, self.pending(lambda record: not record.reached))
        while self.clock.left() > 0:
            if lost := self.pending(lambda record: record.rounds and not record.grade and not record.rescued):
                self.ddn_wave(lost)
                continue
            rows = self.pending(lambda record: record.next_plan(effort))
            if not rows:
                return
            rows.sort(key=self.promise, reverse=True)
            plan = self.records[rows[0]].next_plan(effort) or FAST
            rows = [row for row in rows if self.records[row].next_plan(effort) is plan]
            self.search_wave("smaller answers", plan, rows[: max(len(self.records) // 4, 4 * self.batch * self.cores)])

    def promise(self, row: Row) -> float:
        """The score that another round may gain, for its time."""
        record = self.records[row]
        cost = min(record.norm / math.prod(row.photo.shape), TOO_COSTLY)
        return cost * (100, 10, 1)[record.rounds] if record.rounds < 3 else cost / record.rounds / (1 + record.idle)

    def attack_with_ddn(self, rows: Sequence[Row], photos_left: int) -> None:
        """The rows of one photo. The schedule is cut to that photo's share of the time."""
        photo, kinds, settings = rows[0].photo, [row.kind for row in rows], self.settings
        published, asked = settings.method == "ddn", settings.steps or 100
        margin = 0.2 if settings.margin is None else settings.margin
        window = Window(read_pixels(photo.path).to(self.device), whole=True)
        images = window.image().repeat(len(rows), 1, 1, 1)

        def leads(images: Tensor) -> tuple[Tensor, Tensor]:
            self.clock.passes += 2 * len(images)
            # The published clamp has no gradient at 0 and 1, so it never moves a saturated pixel.
            return contest_leads(self.models, kinds, photo.label, images.clamp(0, 1) if published else images)

        if self.clock.left() < math.inf and not self.step_seconds:  # time the last of three steps
            stamps = [time.monotonic() for _ in ddn(leads, images, 3)]
            self.step_seconds = stamps[2] - stamps[1]
        share = self.clock.left() / photos_left / (self.step_seconds or 1) - 2  # the judges cost about two steps
        steps = int(min(asked, max(share, 2)))
        if steps < asked and not self.shortened:
            self.shortened = True
            say(f"warning: DDN's schedule is shortened from {asked} to about {steps} steps, to fit the time limit")
        started, run = (
            time.monotonic(),
            ddn(leads, images, steps, margin, settings.radius, steps < asked or not published),
        )
        for taken, best in enumerate(run, 1):  # noqa: B007
            if self.clock.left() <= 0:
                break
        self.step_seconds += 0.5 * ((time.monotonic() - started) / taken - self.step_seconds)
        batch, done = Batch([window]), not self.clock.interrupted
        for row, delta in zip(rows, best.view_as(images), strict=True):
            with true_fp32():
                grade = batch.problem(*self.roles[row.kind], [photo.label], self.clock).grade(batch.flatten([delta]))
            record = replace(self.records[row], reached=True, rescued=done)
            self.save(row, record, delta.clone() if record.offer(int(grade), float(delta.norm())) else None)

    def ddn_wave(self, rows: list[Row]) -> None:
        groups = defaultdict(list)
        for row in rows:
            groups[row.photo].append(row)

        def job(photo: Photo, photos_left: int) -> None:
            in_halves(lambda _: self.attack_with_ddn(groups[photo], photos_left), [photo], self.fail)

        self.bar.set_description("DDN", refresh=False)
        self.bar.reset(len(rows))
        run_jobs([partial(job, photo, len(groups) - i) for i, photo in enumerate(groups)], 1, self.clock)

    def run(self) -> None:
        with self.bar:
            if self.settings.method == "ddn":
                self.ddn_wave(self.pending(lambda record: not record.rescued))
            else:
                self.search()


# %% The zip
# The zip is put together from the work folder, one tensor at a time. What the summary counts as a
# success is a tensor that the judges passed, through the grader's own pipeline.


@dataclass
class Summary:
    path: Path
    photos: int
    successes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    fp32_only: int = 0  # successes that are not known to hold in TF32
    mean_norm: float = 0
    missed: set[int] = field(default_factory=set)  # photos that were not attacked
    complete: bool = False  # every photo was attacked, and nothing interrupted the run
    passes: float = 0
    seconds: float = 0

    @property
    def score(self) -> float:
        return contest_score(sum(self.successes.values()), self.photos, self.mean_norm)

    def __str__(self) -> str:
        counts = ", ".join(f"type {kind.upper()} {count}/{self.photos}" for kind, count in self.successes.items())
        apart = f" ({self.fp32_only} of them checked in fp32 only)" if self.fp32_only else ""
        lines = f"wrote {self.path}", f"successes: {counts}{apart}", f"mean norm: {self.mean_norm:.4e}"
        return "\n".join([*lines, f"score: {self.score:.3f}", f"time: {self.seconds:.1f} s"])


def check_output(out: Path) -> None:
    if not os.access(out.parent, os.W_OK) or not out.parent.is_dir():
        raise InputError(f"cannot write {out}: {out.parent} is not a folder that can be written")
    if out.exists() and not (out.is_file() and os.access(out, os.W_OK)):
        raise InputError(f"cannot write {out}: it is a folder, a device or a read-only file")


def write_zip(rows: list[Row], work: Work, summary: Summary) -> None:
    with work.writing(summary.path) as file, zipfile.ZipFile(file, "w") as archive:
        for photo, kind, name in rows:
            saved, member = work.load(name), f"{photo.idx}_{kind}.pt"
            record, delta = Record(**saved.get("record", {})), saved.get("delta")
            cost = record.norm / math.prod(photo.shape)
            if cost <= TOO_COSTLY:
                summary.successes[kind] += 1
                summary.fp32_only += record.grade == FP32_ONLY
                summary.mean_norm += cost / summary.photos
            elif record.reached:
                reason = "its success would cost more score than it earns" if record.grade else "the attack failed"
                say(f"warning: {member} is saved as zeros: {reason}")
            else:
                summary.missed.add(photo.idx)
            with archive.open(member, "w", force_zip64=math.prod(photo.shape) > 5e8) as stream:
                torch.save(delta if cost <= TOO_COSTLY else torch.zeros(photo.shape), stream)


@torch.inference_mode(False)
def solve(
    split: str | Path | None = None, out: str | Path = "submission.zip", started: float | None = None, **options: Any
) -> Summary:
    """Attack a split and write the zip. `options` are the fields of Settings.

    The time limit runs from `started`, a `time.monotonic()` reading, or else from this call.
    """
    started, settings, out = started or time.monotonic(), Settings(**options), Path(out).resolve()
    split = split or Path(os.environ.get("DATA_DIR", "dataset"), os.environ.get("TEST_SPLIT", "test_public"))
    photos, faults = read_split(Path(split))
    for fault in faults:
        say(f"warning: skipping {fault}")
    if not photos:
        raise InputError(f"{split} has no usable photo")
    check_output(out)
    device, summary = pick_device(settings.device), Summary(out, len(photos) + len(faults))
    facts = RESNET, VIT, FAST, NORMAL, DEEP, device.type, replace(settings, models=None, device=None, quiet=False)
    names = [f"{photo.idx}_{fingerprint(sha256(photo.path), photo.label, facts)}" for photo in photos]
    rows = [Row(photo, kind, f"{name}_{kind}") for photo, name in zip(photos, names, strict=True) for kind in KINDS]

    limit = settings.time_limit or max(60, 6 * summary.photos)
    zip_seconds = sum(4 * math.prod(row.photo.shape) for row in rows) / 200e6
    clock = Clock(started + 0.99 * limit - 2.5 - zip_seconds)
    models = load_models(settings.models, device)
    with Work(out.with_name(f"{out.name}.work"), clock) as work:
        clock.deadline -= 4 * (work.ranks > 1)  # torchrun's own start and exit
        solver = Solver([row for i, row in enumerate(rows) if i // 2 % work.ranks == work.rank], settings, work, models)
        solver.run()
        if work.meet():
            if clock.interrupted and out.exists():
                summary.path = out.with_suffix(".partial.zip")
                say(f"warning: {out} is left as it was; the answers so far go to {summary.path}")
            write_zip(rows, work, summary)
            unreached = summary.missed - {photo.idx for photo in solver.faulty}
            if unreached:
                say(f"warning: {len(unreached)} of {summary.photos} photos were not reached")
            if unreached or clock.interrupted:
                say(f"warning: stopped early; the same command goes on from the work in {work.folder}")
            else:
                work.clear()
    summary.complete = not (clock.interrupted or (work.rank == 0 and (faults or summary.missed)))
    summary.passes, summary.seconds = clock.passes, time.monotonic() - started
    if work.rank == 0:
        print(summary)
    return summary


# %% Main


def exit_code(command: Callable[[], int]) -> int:
    """Run a command. A fault that the user can put right becomes one line and exit code 2."""
    try:
        return command()
    except (InputError, OSError) as error:
        say(f"error: {error}")
    except KeyboardInterrupt:
        say("error: interrupted before there was anything to write")
    return 2


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", metavar="DIR", help="the weights' folder (default: $MODELS_DIR, else models)")
    parser.add_argument("--device", help="such as cpu, cuda or mps (default: the best there is)")


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Exit code 0: every photo was attacked. 1: the zip is written, but not every photo was. 2: no zip."""
    parser = argparse.ArgumentParser(prog, description="Solve a Double Agent Dilemma split.", epilog=main.__doc__)
    parser.add_argument("split", nargs="?", help="images/ and labels.json (default: $DATA_DIR/$TEST_SPLIT)")
    parser.add_argument("out", nargs="?", default="submission.zip", help="default: submission.zip")
    parser.add_argument("--method", choices=("search", "ddn"), default="search", help="default: search")
    parser.add_argument("--effort", choices=EFFORTS, help="of the search (default: best)")
    parser.add_argument("--steps", type=int, help="of DDN (default: 100)")
    parser.add_argument("--margin", type=float, help="of DDN (default: 0.2)")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="or inf (default: 6 a photo, at least 60)")
    add_model_options(parser)
    parser.add_argument("--quiet", action="store_true", help="hide the progress bar")
    options = vars(parser.parse_intermixed_args(argv))
    started = LAUNCHED if argv is None or prog else None  # a command's time runs from launch, a caller's from now
    return exit_code(lambda: 0 if solve(started=started, **options).complete else 1)


if __name__ == "__main__":
    sys.exit(main())
