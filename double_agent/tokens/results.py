"""A study's outcomes as attacks.csv, adversarial PNGs, and tables of robust accuracy."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torchvision.transforms.functional as TF

from double_agent.inputs.models import Victim
from double_agent.inputs.photos import Sample
from double_agent.solution import Work, fingerprint, whole_file
from double_agent.table import table
from double_agent.tokens import paper
from double_agent.tokens.attack import Series
from double_agent.tokens.study import Finding, Outcome

Row = dict[str, Any]
PUBLISHED = "The paper's figure"


class Cell(NamedTuple):
    """One model, method, threat and budget, over the photos."""

    victim: Victim
    series: Series
    budget: int
    rows: list[Row]

    @property
    def method(self) -> str:
        course = self.rows[0]["course"]
        return self.series.title + f" ({course})" * bool(course)

    @property
    def standing(self) -> int:
        return sum(not row["broken"] for row in self.rows)

    @property
    def accuracy(self) -> str:
        return percent(self.standing, len(self.rows))

    @property
    def correct(self) -> int:
        return sum(row["clean_correct"] for row in self.rows)

    @property
    def clean(self) -> str:
        return percent(self.correct, len(self.rows))

    def total(self, column: str) -> float:
        return sum(row[column] for row in self.rows)


def wilson(successes: int, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval, in percent."""
    z = 1.959964
    centre, spread = successes + z**2 / 2, z * math.sqrt(successes * (count - successes) / count + z**2 / 4)
    return max(0, 100 * (centre - spread) / (count + z**2)), min(100, 100 * (centre + spread) / (count + z**2))


def percent(successes: int, count: int) -> str:
    low, high = wilson(successes, count)
    return f"{100 * successes / count:.1f} [{low:.1f}, {high:.1f}]"


def save_image(finding: Finding, stage: str, outcome: Outcome, out: Path) -> str:
    """The PNG's path from `out`. It is empty where nothing broke, or where no image can hold the values."""
    victim, series, sample, _ = finding
    if not outcome["broken"] or series.threat.unclipped:
        return ""
    model = re.sub(r"[^\w.]", "_", victim.name) + f"-{fingerprint(victim.spec)[:6]}" * bool(victim.checkpoint)
    setting = f"{series.method}-patch{series.threat.patch}" + f"-linf{series.threat.linf}" * bool(series.threat.linf)
    path = Path("images", model, f"{setting}-{stage}", f"{sample.idx}.png")
    (out / path).parent.mkdir(parents=True, exist_ok=True)
    with whole_file(out / path) as draft:
        TF.to_pil_image(outcome["image"]).save(draft, "png", compress_level=1)
    return path.as_posix()


def source_of(sample: Sample) -> str:
    return f"{sample.path.parent.name}/{sample.path.name}".lstrip("=+-@\t\r ")  # never a formula


def setting_of(victim: Victim, series: Series, budget: int, sample: Sample) -> Row:
    """The columns that say which attack a row is."""
    return {
        "model": victim.spec,
        "method": series.method,
        "patch": series.threat.patch,
        "budget": budget,
        "tokens": victim.tokens(budget),
        "linf": series.threat.linf or "",
        "unclipped": int(series.threat.unclipped),
        "index": sample.idx,
        "label": sample.label,
    }


def collect(
    findings: Sequence[Finding], work: Work, classes: Sequence[str], out: Path, save_images: bool
) -> tuple[list[Cell], int]:
    """The cells, and the number of findings that are unfinished. Those are left out whole, so as to bias no figure."""
    cells: dict[object, Cell] = {}
    unfinished = 0
    for finding in findings:
        victim, series, sample, names = finding
        outcomes = [work.load(name) for name in names]
        if not all(outcomes):
            unfinished += 1
            continue
        fewest: Row = {}
        if series.fewest:
            last = outcomes.pop()
            fewest = {"fewest": last["changed"] if last["broken"] else "", "fewest_passes": last["passes"]}
            fewest["fewest_image"] = save_image(finding, "fewest", last, out) if save_images else ""
        for budget, outcome in zip(series.budgets, outcomes, strict=True):
            row = setting_of(victim, series, budget, sample) | {
                "clean_correct": int(outcome["clean_correct"]),
                "broken": int(outcome["broken"]),
                "changed": outcome["changed"],
                "passes": outcome["passes"],
                "seconds": round(outcome["seconds"], 3),
                "image": save_image(finding, f"budget{budget}", outcome, out) if save_images else "",
                "source": source_of(sample),
                "led_to": classes[outcome["led_to"]] if outcome["broken"] else "",
                "course": outcome["course"],
            }
            cells.setdefault((victim.spec, series, budget), Cell(victim, series, budget, [])).rows.append(row | fewest)
    return list(cells.values()), unfinished


def accuracy_table(cells: Sequence[Cell]) -> str:
    header = ["Model", "Method", "Patch", "Tokens", "Linf", "Clean %", "Robust %", "Standing", "Mean passes", "Seconds"]
    rows = [
        [
            cell.victim.spec,
            cell.method,
            str(cell.series.threat.patch),
            str(cell.victim.tokens(cell.budget)),
            str(cell.series.threat.linf or "-"),
            cell.clean,
            cell.accuracy,
            f"{cell.standing}/{len(cell.rows)}",
            f"{cell.total('passes') / len(cell.rows):.1f}",
            f"{cell.total('seconds'):.1f}",
        ]
        for cell in cells
    ]
    figures = [paper.printed_figure(cell.victim, cell.series.threat, cell.budget) for cell in cells]
    if set(figures) == {"-"}:
        return table(header, rows)
    rows = [[*row, figure] for row, figure in zip(rows, figures, strict=True)]
    return f"{table([*header, PUBLISHED], rows)}\n\nThe paper's figures are for other photos, and unclipped values."


def fewest_table(cells: Sequence[Cell]) -> str:
    """Over the photos that the model gets right when clean."""
    rows = []
    for victim, series, budget, cell_rows in cells:
        if budget == series.budgets[0]:
            counts = [row["fewest"] or math.inf for row in cell_rows if row["clean_correct"]]
            figures = [f"{median(counts):g}", f"{max(counts):g}"] if counts else ["-", "-"]
            rows.append([victim.spec, series.title, str(series.threat.patch), *figures, str(counts.count(math.inf))])
    return table(["Model", "Method", "Patch", "Fewest tokens, median", "Most", "Never broken"], rows)


def study_table(cells: Sequence[Cell]) -> str:
    found = {(c.victim.spec, c.series.method, c.series.threat, c.budget): c.accuracy for c in cells}
    rows = []
    for spec, cell in {cell.victim.spec: cell for cell in cells}.items():
        printed = paper.printed(cell.victim)
        rows.append([spec, "clean", printed[0], cell.clean, cell.clean])
        for experiment, figure in zip(paper.EXPERIMENTS, printed[1:], strict=True):
            ours = [found.get((spec, *experiment.series_key(m), experiment.budget), "-") for m in paper.COLUMNS]
            rows.append([spec, experiment.title, figure, *ours])
    return table(["Model", "Experiment", PUBLISHED, "paper --unclipped", "race"], rows)
