"""The models side by side: a table, and their curves of accuracy against the norm allowed."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

from double_agent.inputs.models import Victim
from double_agent.pictures import as_label
from double_agent.study.summary import percent, wilson
from double_agent.table import table

SHOWN_SHARE = 0.95  # of the norms, on the figure's axis: a few large ones would squeeze the rest
MARGIN = 1.1  # past the last of them


class Curve(NamedTuple):
    """One model's norms: 0 for a photo that it gets wrong as it is, and infinite for one that was never fooled."""

    victim: Victim
    norms: list[float]

    def standing(self, eps: float) -> int:
        return sum(norm > eps for norm in self.norms)


def accuracy_table(curves: Sequence[Curve], all_eps: Sequence[float]) -> str:
    rows = []
    for curve in curves:
        right = [norm for norm in curve.norms if norm > 0]
        size = " x ".join(map(str, curve.victim.size))
        clean, *robust = (percent(curve.standing(eps), len(curve.norms)) for eps in (0, *all_eps))
        typical = f"{median(right):.3g}" if right else "-"
        rows.append([curve.victim.spec, size, str(len(curve.norms)), clean, typical, *robust])
    header = ["Model", "Input", "Photos", "Clean %", "Median norm", *(f"Robust % at {eps:g}" for eps in all_eps)]
    return table(header, rows)


def accuracy_figure(curves: Sequence[Curve], all_eps: Sequence[float]) -> Figure:
    finite = sorted({0, *(norm for curve in curves for norm in curve.norms if norm < math.inf)})
    end = MARGIN * max(*all_eps, finite[int(SHOWN_SHARE * len(finite))])
    steps = [*(norm for norm in finite if norm < end), end]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    lines = []
    for curve in curves:
        counts = [curve.standing(step) for step in steps]
        (line,) = axes.step(steps, [100 * count / len(curve.norms) for count in counts], where="post", clip_on=False)
        low, high = zip(*(wilson(count, len(curve.norms)) for count in counts), strict=True)
        axes.fill_between(steps, low, high, step="post", color=line.get_color(), alpha=0.15, linewidth=0)
        lines.append(line)
    for eps in all_eps:
        axes.axvline(eps, color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="ε: the L2 norm allowed at the model's input, with values in [0, 1]", xlim=(0, end))
    axes.set(ylabel="robust accuracy (%), with 95% intervals", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    names = [as_label(curve.victim.spec) for curve in curves]
    figure.legend(lines, names, loc="outside upper center", frameon=False, fontsize=9)
    return figure
