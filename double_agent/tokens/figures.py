"""The paper's figures: accuracy against budget, accuracy against patch size, and examples."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from double_agent.solution import Work, whole_file
from double_agent.tokens.results import Cell, wilson
from double_agent.tokens.study import Finding

STYLES = {"race": "o-", "paper": "s--"}


def curves(cells: Sequence[Cell], x_label: str, x: Callable[[Cell], int], panel: Callable[[Cell], str]) -> Figure:
    """A line for each model and method. Settings with a single point are drawn only if there is nothing else."""
    panels: dict[str, dict[tuple[str, str], list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in sorted(cells, key=x):
        linf = f", at most {cell.series.threat.linf} grey levels" if cell.series.threat.linf else ""
        panels[panel(cell) + linf][cell.victim.spec, cell.series.title].append(cell)
    panels = {title: lines for title, lines in panels.items() if max(map(len, lines.values())) > 1} or panels
    models = list(dict.fromkeys(cell.victim.spec for cell in cells))
    figure = Figure(figsize=(4.5 * len(panels) + 4, 4), layout="constrained")
    legend = {}
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for (spec, method), line in lines.items():
            xs, ys = [x(cell) for cell in line], [100 * cell.standing / len(cell.rows) for cell in line]
            low, high = zip(*(wilson(cell.standing, len(cell.rows)) for cell in line), strict=True)
            colour, style = f"C{models.index(spec)}", STYLES[line[0].series.method]
            legend[f"{spec}, {method}".replace("$", r"\$")] = axes.plot(xs, ys, style, color=colour, clip_on=False)[0]
            axes.vlines(xs, low, high, color=colour, alpha=0.4)
        axes.set(title=title, xlabel=x_label, ylabel="robust accuracy (%)", xscale="log", ylim=(0, 100))
        ticks = sorted({x(cell) for line in lines.values() for cell in line})
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.minorticks_off()
    figure.legend(list(legend.values()), list(legend), loc="outside right upper", frameon=False, fontsize=8)
    return figure


def examples(findings: Sequence[Finding], work: Work) -> Figure:
    """For each model and method, its first break of a photo that the model gets right."""
    shown: dict[tuple[str, str], tuple] = {}
    for victim, series, sample, names in findings:
        if (victim.spec, series.title) not in shown:
            outcome = next((o for o in map(work.load, names) if o and o["broken"] and o["clean_correct"]), None)
            if outcome:
                image = outcome["image"] / (1 if series.threat.unclipped else 255)
                shown[victim.spec, series.title] = victim.crop(sample.path) / 255, image
    figure = Figure(figsize=(7.5, 2.9 * len(shown) or 1), layout="constrained")
    if not shown:
        figure.suptitle("No correctly classified photo was broken.")
        return figure
    rows = figure.subfigures(len(shown), squeeze=False)[:, 0]
    for row, ((spec, method), (original, image)) in zip(rows, shown.items(), strict=True):
        row.suptitle(f"{spec}, {method}", parse_math=False, fontsize=10)
        change = 0.5 + (image - original) / (2 * (image - original).abs().max())
        pictures = {"original": original, "adversarial": image, "perturbation, scaled": change}
        for axes, (title, picture) in zip(row.subplots(1, 3), pictures.items(), strict=True):
            axes.imshow(picture.clamp(0, 1).permute(1, 2, 0).numpy())
            axes.set_title(title, fontsize=9)
            axes.set_axis_off()
    return figure


def draw(cells: Sequence[Cell], findings: Sequence[Finding], work: Work, out: Path) -> None:
    figures = {
        "budget": curves(cells, "budget", lambda c: c.budget, lambda c: f"patches of side {c.series.threat.patch}"),
        "patch_size": curves(cells, "patch side", lambda c: c.series.threat.patch, lambda c: f"budget {c.budget}"),
        "examples": examples(findings, work),
    }
    for name, figure in figures.items():
        with whole_file(out / f"{name}.png") as draft:
            figure.savefig(draft, format="png", dpi=120)
