"""The report's pictures, as data URIs, and the geometry behind them."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from itertools import cycle

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter
from torch import Tensor

from double_agent.pictures import as_label, as_png
from double_agent.solution import axis_matrix, contest_score

NAMES = {"a": "Type A: fools ViT-Tiny", "b": "Type B: fools ResNet-18"}
ROUND_NORMS = (1, 3)  # times a power of ten: the marks on a log axis
LEGEND_LINE = 0.2  # inches
MARKERS = "os^Dv<>"
COLOURS = {"a": "#c2410c", "b": "#1d4ed8"}


def data_uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def encode(image: Tensor, kind: str = "jpeg") -> str:
    data = io.BytesIO()
    TF.to_pil_image((image.clamp(0, 1) * 255).round().byte()).save(data, kind, quality=70)
    return data_uri(kind, data.getvalue())


def visible_square(height: int, width: int) -> dict[str, float]:
    """What the crop keeps, in percent of the photo."""
    rows, cols = (axis_matrix(size, min(height, width))[1] for size in (height, width))
    down = {"top": rows.start / height, "height": (rows.stop - rows.start) / height}
    across = {"left": cols.start / width, "width": (cols.stop - cols.start) / width}
    return {side: round(100 * share, 2) for side, share in (down | across).items()}


def token_energy(delta: Tensor) -> Tensor:
    """14 x 14 shares of the squared norm. A pixel's energy goes to the tokens that it feeds, in proportion."""
    short, energy = min(delta.shape[1:]), delta.double().square().sum(0)
    rows, cols = (axis_matrix(size, short)[0].double().unflatten(0, (14, 16)).sum(1) for size in energy.shape)
    tokens = F.normalize(rows, p=1, dim=0) @ energy @ F.normalize(cols, p=1, dim=0).T
    return (tokens / energy.sum().clamp_min(1e-300)).float()


def heat_map(shares: Tensor) -> str:
    """One scale for every map, so that they compare: white is a quarter of the energy or more."""
    colours = colormaps["inferno"]((shares / 0.25).sqrt().numpy())
    return encode(torch.from_numpy(colours[..., :3]).permute(2, 0, 1), "png")


def chart(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.8), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def finish(axes: Axes, named: Mapping[str, Artist]) -> str:
    """With a legend above, for which the chart grows."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    labels = [as_label(name) for name in named]
    axes.legend(list(named.values()), labels, frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1))
    figure.set_figheight(figure.get_figheight() + LEGEND_LINE * len(named))
    return data_uri("png", as_png(figure, dpi=150))


def penalty_factor(mean_norm: float) -> float:
    return contest_score(2, 1, mean_norm) / 100


def penalty_chart(mean_norms: Mapping[str, float]) -> str:
    """With a point for each submission."""
    axes = chart("m, the mean norm", "PF")
    norms = [0, *torch.logspace(-7, -3, 200).tolist()]
    axes.plot(norms, [penalty_factor(norm) for norm in norms], color="#555")
    points = {}
    for (name, mean_norm), marker in zip(mean_norms.items(), cycle(MARKERS)):
        factor = penalty_factor(mean_norm)
        (points[f"{name}: {factor:.4f}"],) = axes.plot(mean_norm, factor, marker, clip_on=False)
    axes.set_xscale("symlog", linthresh=1e-7, linscale=0.3)
    axes.set_xlim(left=0)
    return finish(axes, points)


def comparison_chart(norms: Mapping[str, Sequence[float]]) -> str:
    """Each submission's norm on each photo. A failure's is infinite, and is not drawn."""
    axes = chart("photos, from the easiest to the hardest", "L2 norm")
    by_photo = sorted(zip(*norms.values(), strict=True), key=min)
    points = {}
    for name, values, marker in zip(norms, zip(*by_photo, strict=True), cycle(MARKERS)):
        (points[name],) = axes.plot(values, marker, markersize=4, fillstyle="none")
    if any(0 < norm < math.inf for row in by_photo for norm in row):
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=ROUND_NORMS), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xticks=[], xlim=(-1, len(by_photo)))
    return finish(axes, points)


def norm_chart(norms: Mapping[str, Sequence[float]]) -> str:
    axes = chart("L2 norm", "photos")
    top = max(map(max, norms.values())) or 1
    for kind, values in norms.items():
        axes.hist(values, bins=20, range=(0, top), alpha=0.6, color=COLOURS[kind])
    axes.locator_params("y", integer=True)
    return finish(axes, {NAMES[kind]: Patch(color=COLOURS[kind], alpha=0.6) for kind in norms})


def energy_chart(energies: Mapping[str, Sequence[Tensor]]) -> str:
    axes = chart("tokens, strongest first", "share of the energy (%)")
    lines = {}
    for kind, maps in energies.items():
        if curves := [shares.flatten().sort(descending=True).values.cumsum(0) for shares in maps if shares.any()]:
            mean = 100 * torch.stack(curves).mean(0)
            (lines[NAMES[kind]],) = axes.plot(range(1, 197), mean.numpy(), color=COLOURS[kind])
    axes.set(xscale="log", xlim=(1, 196), ylim=(0, 100))
    axes.set_xticks([1, 5, 20, 196], ["1", "5", "20", "196"])
    return finish(axes, lines)
