"""`fool`'s two figures: accuracy against norm, and a sheet of examples."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from double_agent.pair.fool.results import MARK, Result
from double_agent.pictures import Example, example_sheet, save_figure, shrunk

EXAMPLES = 4


def accuracy(norms: Sequence[float], title: str) -> Figure:
    """A failure's norm is infinite, so it stands all the way."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    steps = sorted({0, *(norm for norm in norms if norm < math.inf)})
    steps.append(1.1 * steps[-1] or 1)
    standing = [100 * sum(norm > step for norm in norms) / max(1, len(norms)) for step in steps]
    axes.step(steps, standing, where="post", clip_on=False)
    axes.set(xlabel="L2 norm allowed, with values in [0, 1]", xlim=(0, steps[-1]), ylim=(0, 100))
    axes.set_ylabel(f"accuracy under attack (% of {len(norms)} photos)")
    axes.set_title(title, parse_math=False, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def example(result: Result, photo: Image.Image, picture: Image.Image, names: Sequence[str]) -> Example:
    before, after = (f"{names[g[0].label]}, {g[0].confidence:.0%}" for g in (result.before, result.after))
    return Example(f"{result.sample.source}: norm {result.norm:.3g}", shrunk(photo), before, shrunk(picture), after)


def draw(examples: Mapping[int, Example], norms: Sequence[float], specs: Sequence[str], out: Path) -> None:
    """The examples are by photo."""
    title = "\n".join(f"{verb} {spec}" for verb, spec in zip(("fooling", "and keeping"), specs, strict=False))
    save_figure(accuracy(norms, title), out / "accuracy.png", MARK)
    save_figure(example_sheet([examples[idx] for idx in sorted(examples)]), out / "examples.png", MARK)
