"""The search's view of photos that reach each model through its own timm transform."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from PIL import Image
from timm.data.transforms import str_to_pil_interp
from torch import Tensor

from double_agent.inputs.models import Victim
from double_agent.solution import Engine, cell_side

FILTER_REACH = 3  # how far past the crop a resize may read, in the crop's pixels


class Span(NamedTuple):
    """One axis of the part of a photo that may change, in cells of pixels that move as one."""

    size: int  # the photo's
    start: int
    stop: int
    cell: int

    @classmethod
    def seen(cls, size: int, resized: int, crop: int, cell: int) -> Span:
        half = (crop / 2 + FILTER_REACH) * size / resized + FILTER_REACH
        return cls(size, max(0, int(size / 2 - half)), min(size, math.ceil(size / 2 + half)), cell)

    @property
    def cells(self) -> int:
        return math.ceil((self.stop - self.start) / self.cell)

    def matrix(self, resized: int, crop: int, victim: Victim) -> Tensor:
        """Crop x cells: what Pillow's own resize, and then the crop, make of each cell."""
        basis = torch.zeros(self.size, self.cells)
        pixels = torch.arange(self.start, self.stop)
        basis[pixels, (pixels - self.start) // self.cell] = 1
        image = TF.to_pil_image(basis, "F")
        image = image.resize((self.cells, resized), str_to_pil_interp(victim.config["interpolation"]))
        return TF.center_crop(TF.pil_to_tensor(image), [crop, self.cells])[0]


def resized_size(image: Image.Image, victim: Victim) -> tuple[int, int]:
    """Height and width, after the transform's first step. One bit a pixel is quick to resize."""
    width, height = victim.transform.transforms[0](Image.new("1", image.size)).size
    return height, width


class Sheet:
    """One photo, and the window of it that the fooled model sees. A *grid* has a change for each cell of it."""

    def __init__(self, image: Image.Image, fooled: Victim) -> None:
        self.image = image
        self.cell = cell_side((3, image.height, image.width))
        axes = zip((image.height, image.width), resized_size(image, fooled), fooled.size, strict=True)
        self.down, self.across = (Span.seen(*axis, self.cell) for axis in axes)
        self.corners = self.across.start, self.down.start, self.across.stop, self.down.stop
        self.pixels = TF.pil_to_tensor(image.crop(self.corners))

    def matrices(self, victim: Victim) -> list[Tensor]:
        axes = zip((self.down, self.across), resized_size(self.image, victim), victim.size, strict=True)
        return [span.matrix(resized, crop, victim) for span, resized, crop in axes]

    def box(self) -> tuple[Tensor, Tensor]:
        """How far each cell may fall and rise."""
        values = self.pixels / 255
        return F.max_pool2d(-values, self.cell, ceil_mode=True), 1 - F.max_pool2d(values, self.cell, ceil_mode=True)

    def picture(self, grid: Tensor) -> Image.Image:
        """The photo with that change, in whole levels."""
        levels = (grid * 255).round().short().repeat_interleave(self.cell, 1).repeat_interleave(self.cell, 2)
        _, height, width = self.pixels.shape
        window = (self.pixels + levels[:, :height, :width]).clamp(0, 255).byte()
        picture = self.image.copy()
        picture.paste(TF.to_pil_image(window), self.corners)
        picture.info.clear()  # the pixels are all that counts: no profile, no transparent colour
        return picture


def pad_to(values: Tensor, height: int, width: int) -> Tensor:
    return F.pad(values, (0, width - values.shape[-1], 0, height - values.shape[-2]))


def pack(crops: Sequence[Tensor]) -> Tensor:
    """Every model's input in one tensor, as the search wants it: the first's, and the other's in further channels."""
    height, width = crops[0].shape[2:]
    values = torch.cat([crop.flatten(1) for crop in crops], 1)
    return F.pad(values, (0, -values.shape[1] % (height * width))).unflatten(1, (-1, height, width))


def unpack(inputs: Tensor, victims: Sequence[Victim], number: int) -> Tensor:
    start = sum(3 * math.prod(victim.size) for victim in victims[:number])
    shape = (3, *victims[number].size)
    return inputs.flatten(1)[:, start : start + math.prod(shape)].unflatten(1, shape)


class Canvas:
    """A batch of photos, with resizing taken as linear. The first of the victims is the fooled one."""

    def __init__(self, images: Sequence[Image.Image], victims: Sequence[Victim], engine: Engine) -> None:
        self.victims = victims
        self.device = engine.device
        self.dtype = engine.dtype
        self.sheets = [Sheet(image, victims[0]) for image in images]
        self.height = max(sheet.down.cells for sheet in self.sheets)
        self.width = max(sheet.across.cells for sheet in self.sheets)
        self.clean = self.crops(images)
        self.lenses = [self.lens(victim) for victim in victims]

    def crops(self, images: Sequence[Image.Image]) -> Tensor:
        return pack([torch.stack([victim.crop(image) for image in images]) for victim in self.victims]).to(self.device)

    def lens(self, victim: Victim) -> tuple[Tensor, Tensor]:
        matrices = [sheet.matrices(victim) for sheet in self.sheets]
        rows = torch.stack([pad_to(down, len(down), self.height) for down, _ in matrices])
        cols = torch.stack([pad_to(across, len(across), self.width) for _, across in matrices])
        return rows.to(self.device, self.dtype), cols.to(self.device, self.dtype)

    def flatten(self, grid: Tensor) -> Tensor:
        return pad_to(grid, self.height, self.width).flatten()

    def unflatten(self, delta: Tensor, photo: int) -> Tensor:
        sheet = self.sheets[photo]
        return delta.view(3, self.height, self.width)[:, : sheet.down.cells, : sheet.across.cells]

    def box(self) -> tuple[Tensor, Tensor]:
        lows, highs = zip(*(map(self.flatten, sheet.box()) for sheet in self.sheets), strict=True)
        return torch.stack(lows).to(self.device), torch.stack(highs).to(self.device)

    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        grids = delta.to(self.dtype).view(-1, 3, self.height, self.width)
        return self.clean[ids] + pack([rows[ids, None] @ grids @ cols[ids, None].mT for rows, cols in self.lenses])

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        return self.quick_view(delta, ids)


class AsSaved(NamedTuple):
    """The same photos as 8-bit files, through timm's transform, which rounds. Only the gradient is the linear one."""

    canvas: Canvas

    def box(self) -> tuple[Tensor, Tensor]:
        return self.canvas.box()

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        canvas = self.canvas
        rows = zip(delta.detach().cpu(), ids.tolist(), strict=True)
        return canvas.crops([canvas.sheets[photo].picture(canvas.unflatten(row, photo)) for row, photo in rows])

    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        linear = self.canvas.quick_view(delta, ids)
        return self.true_view(delta, ids) + (linear - linear.detach())
