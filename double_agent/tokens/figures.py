"""The paper's figures: accuracy against budget, accuracy against patch size, and examples."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from double_agent.pictures import Example, as_label, example_sheet, save_figure
from double_agent.study.summary import wilson
from double_agent.tokens.folder import MARK, Outcome, Trial
from double_agent.tokens.results import Cell

STYLES = {"race": "o-", "paper": "s--"}
SPREAD = 0.3  # of the gap between two ticks: the lines stand side by side, so that their intervals do not overlap
LEAST_EXAMPLES = 4
Lines = dict[tuple[str, str], list[Cell]]  # by model and method


def draw_panel(axes: Axes, lines: Lines, x: Callable[[Cell], int], models: Sequence[str]) -> dict[str, Line2D]:
    """Every line starts from the clean accuracy. Gives the legend's entries."""
    ticks = sorted({0} | {x(cell) for line in lines.values() for cell in line})
    legend = {}
    for number, ((spec, method), line) in enumerate(lines.items()):
        points = [(0, line[0].correct, len(line[0].rows)), *((x(c), c.standing, len(c.rows)) for c in line)]
        shift = SPREAD * ((number + 0.5) / len(lines) - 0.5)
        xs = [ticks.index(tick) + shift for tick, _, _ in points]
        ys = [100 * standing / count for _, standing, count in points]
        low, high = zip(*(wilson(standing, count) for _, standing, count in points), strict=True)
        colour = f"C{models.index(spec)}"
        (curve,) = axes.plot(xs, ys, STYLES[line[0].series.method], color=colour, clip_on=False, markersize=5)
        legend[f"{as_label(spec)}, {method}"] = curve
        axes.vlines(xs, low, high, color=colour, alpha=0.5, linewidth=1)
    axes.set_xticks(range(len(ticks)), ["clean", *map(str, ticks[1:])])
    return legend


def curves(cells: Sequence[Cell], x_label: str, x: Callable[[Cell], int], panel: Callable[[Cell], str]) -> Figure:
    """A line for each model and method. Settings with a single point are drawn only if there is nothing else."""
    panels: dict[str, Lines] = defaultdict(lambda: defaultdict(list))
    for cell in sorted(cells, key=x):
        linf = f", at most {cell.series.threat.linf} grey levels" if cell.series.threat.linf else ""
        panels[panel(cell) + linf][cell.victim.spec, cell.series.title].append(cell)
    panels = {title: lines for title, lines in panels.items() if max(map(len, lines.values())) > 1} or panels
    models = list(dict.fromkeys(cell.victim.spec for cell in cells))
    figure = Figure(figsize=(4.5 * len(panels) + 4, 4), layout="constrained")
    legend: dict[str, Line2D] = {}
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        legend |= draw_panel(axes, lines, x, models)
        axes.set(title=title, xlabel=x_label, ylabel="robust accuracy (%), with 95% intervals", ylim=(0, 100))
    figure.legend(list(legend.values()), list(legend), loc="outside right upper", frameon=False, fontsize=8)
    return figure


class Gallery:
    """The first few breaks of each model and method in this run."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self.groups: dict[tuple[str, str], dict[int, Example]] = defaultdict(dict)

    def offer(self, trial: Trial, crop: Tensor, outcome: Outcome) -> None:
        victim, series, sample = trial
        group = self.groups[victim.spec, series.title]
        if outcome.image is not None and outcome.clean_correct and len(group) < LEAST_EXAMPLES:
            title = f"{victim.spec}, {series.title}: photo {sample.idx}"
            before = self.class_names[sample.label]
            group.setdefault(sample.idx, Example(title, crop.cpu().clone(), before, outcome.image, outcome.led_to))

    def examples(self) -> list[Example]:
        """The groups take turns to show a break, of a photo that is not shown yet while there is one."""
        groups = [group for group in self.groups.values() if group]
        shown = []
        photos: set[int] = set()
        for turn in range(math.ceil(LEAST_EXAMPLES / max(1, len(groups)))):
            for group in groups:
                if choices := group.keys() - photos or (group if turn == 0 else ()):
                    shown.append(group[min(choices)])
                    photos.add(min(choices))
        return shown


def draw(cells: Sequence[Cell], gallery: Gallery, out: Path) -> None:
    figures = {
        "budget": curves(cells, "budget", lambda c: c.budget, lambda c: f"patches of side {c.series.threat.patch}"),
        "patch_size": curves(cells, "patch side", lambda c: c.series.threat.patch, lambda c: f"budget {c.budget}"),
    }
    examples = gallery.examples()
    if examples or all(cell.standing == cell.correct for cell in cells):  # else the breaks are an earlier run's
        figures["examples"] = example_sheet(examples)
    for name, figure in figures.items():
        save_figure(figure, out / f"{name}.png", MARK)
