"""The paper's figures: accuracy against budget, accuracy against patch size, and examples."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from double_agent.pictures import Example, example_sheet, save_figure
from double_agent.solution import Work
from double_agent.tokens.results import Cell, wilson
from double_agent.tokens.study import Finding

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
        legend[f"{spec}, {method}".replace("$", r"\$")] = curve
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


def first_break(finding: Finding, work: Work, classes: Sequence[str]) -> Example | None:
    victim, series, sample, names = finding
    outcome = next((o for o in map(work.load, names) if o and o["broken"] and o["clean_correct"]), None)
    if outcome is None:
        return None
    image = outcome["image"] / (1 if series.threat.unclipped else 255)
    title = f"{victim.spec}, {series.title}: photo {sample.idx}"
    return Example(title, victim.crop(sample.image()), classes[sample.label], image, classes[outcome["led_to"]])


def examples(findings: Sequence[Finding], work: Work, classes: Sequence[str]) -> list[Example]:
    """The models and methods take turns to show a break, of a photo that is not shown yet while there is one."""
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.victim.spec, finding.series.title].append(finding)
    shown: list[Example] = []
    photos = set()
    for turn in range(math.ceil(LEAST_EXAMPLES / len(groups))):
        for group in groups.values():
            fresh = [finding for finding in group if finding.sample not in photos]
            for finding in fresh if turn else fresh + group:
                if example := first_break(finding, work, classes):
                    shown.append(example)
                    photos.add(finding.sample)
                    break
    return shown


def draw(cells: Sequence[Cell], findings: Sequence[Finding], work: Work, classes: Sequence[str], out: Path) -> None:
    figures = {
        "budget": curves(cells, "budget", lambda c: c.budget, lambda c: f"patches of side {c.series.threat.patch}"),
        "patch_size": curves(cells, "patch side", lambda c: c.series.threat.patch, lambda c: f"budget {c.budget}"),
        "examples": example_sheet(examples(findings, work, classes)),
    }
    for name, figure in figures.items():
        save_figure(figure, out / f"{name}.png", "double-agent tokens")
