"""The search's view of photos that reach each model through its own timm transform."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from PIL import Image
from timm.data.transforms import str_to_pil_interp
from torch import Tensor

from double_agent.inputs.models import Victim
from double_agent.solution import Batch, Engine, Lens, Window, cell_side

FILTER_REACH = 3  # how far past the crop a resize may read, in the crop's pixels


class Span(NamedTuple):
    """One axis of the part of a photo that may change, in whole cells."""

    size: int  # the photo's
    start: int
    stop: int
    cell: int

    @classmethod
    def seen(cls, size: int, resized: int, crop: int, cell: int) -> Span:
        half = (crop / 2 + FILTER_REACH) * size / resized + FILTER_REACH
        start = max(0, int(size / 2 - half))
        cells = (min(size, math.ceil(size / 2 + half)) - start) // cell
        return cls(size, start, start + cells * cell, cell)


@lru_cache(maxsize=64)
def span_matrix(span: Span, resized: int, crop: int, interpolation: str) -> Tensor:
    """Crop x cells: what Pillow's own resize, and then the crop, make of each cell."""
    cells = (span.stop - span.start) // span.cell
    basis = torch.zeros(span.size, cells)
    pixels = torch.arange(span.start, span.stop)
    basis[pixels, (pixels - span.start) // span.cell] = 1 / math.sqrt(span.cell)
    image = TF.to_pil_image(basis, "F").resize((cells, resized), str_to_pil_interp(interpolation))
    return TF.center_crop(TF.pil_to_tensor(image), [crop, cells])[0]


def resized_size(image: Image.Image, victim: Victim) -> tuple[int, int]:
    """Height and width, after the transform's first step. One bit a pixel is quick to resize."""
    width, height = victim.transform.transforms[0](Image.new("1", image.size)).size
    return height, width


class Sheet:
    """One photo, and the window of it that the first of the victims, the fooled one, sees."""

    def __init__(self, image: Image.Image, victims: Sequence[Victim]) -> None:
        self.image = image
        cell = cell_side((3, image.height, image.width))
        axes = zip((image.height, image.width), resized_size(image, victims[0]), victims[0].size, strict=True)
        down, across = (Span.seen(*axis, cell) for axis in axes)
        self.corners = across.start, down.start, across.stop, down.stop
        lenses = []
        for victim in victims:
            spans = zip((down, across), resized_size(image, victim), victim.size, strict=True)
            rows, cols = (span_matrix(*span, victim.config["interpolation"]) for span in spans)
            lenses.append(Lens(victim.crop(image), rows, cols))
        self.window = Window(self.pixels_of(image), cell, slice(None), slice(None), lenses)

    def pixels_of(self, image: Image.Image) -> Tensor:
        return TF.pil_to_tensor(image.crop(self.corners))

    def grid_of(self, picture: Image.Image) -> Tensor:
        return self.window.as_grid((self.pixels_of(picture).short() - self.window.pixels) / 255)

    def picture(self, grid: Tensor) -> Image.Image:
        """The photo with that change, in whole levels."""
        levels = (grid * 255 / self.window.cell).round().short()
        pixels = self.window.pixels.short()
        self.window.cells(pixels).add_(levels[:, :, None, :, None])
        picture = self.image.copy()
        picture.paste(TF.to_pil_image(pixels.clamp_(0, 255).byte()), self.corners)
        picture.info.clear()  # the pixels are all that counts: no profile, no transparent colour
        return picture


def pack(crops: Sequence[Tensor]) -> Tensor:
    """Every model's input in one tensor, as the search wants it: the first's, and the other's in further channels."""
    height, width = crops[0].shape[2:]
    values = torch.cat([crop.flatten(1) for crop in crops], 1)
    return F.pad(values, (0, -values.shape[1] % (height * width))).unflatten(1, (-1, height, width))


def unpack(inputs: Tensor, victims: Sequence[Victim], number: int) -> Tensor:
    start = sum(3 * math.prod(victim.size) for victim in victims[:number])
    shape = (3, *victims[number].size)
    return inputs.flatten(1)[:, start : start + math.prod(shape)].unflatten(1, shape)


class Canvas(Batch):
    """A batch of photos, with resizing taken as linear."""

    def __init__(self, sheets: Sequence[Sheet], victims: Sequence[Victim], engine: Engine) -> None:
        super().__init__([sheet.window for sheet in sheets], engine.device, engine.dtype)
        self.sheets = sheets
        self.victims = victims

    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        return pack(self.crops(delta, ids))

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        return self.quick_view(delta, ids)


class AsSaved(Canvas):
    """The same photos as 8-bit files, through timm's transform, which rounds. Only the gradient is the linear one."""

    def __init__(self, canvas: Canvas) -> None:
        vars(self).update(vars(canvas))

    def true_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        rows = zip(delta.detach().cpu(), ids.tolist(), strict=True)
        pictures = [self.sheets[photo].picture(self.unflatten(row, photo)) for row, photo in rows]
        crops = [torch.stack([victim.crop(picture) for picture in pictures]) for victim in self.victims]
        return pack(crops).to(self.device)

    def quick_view(self, delta: Tensor, ids: Tensor) -> Tensor:
        linear = super().quick_view(delta, ids)
        return self.true_view(delta, ids) + (linear - linear.detach())
