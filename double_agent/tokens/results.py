"""A study's tables of robust accuracy."""

import math
from collections.abc import Sequence
from itertools import product
from statistics import median
from typing import NamedTuple

from double_agent.inputs.models import Victim
from double_agent.inputs.photos import Sample
from double_agent.study.summary import percent
from double_agent.table import table
from double_agent.tokens import paper
from double_agent.tokens.attack import Series
from double_agent.tokens.folder import Folder, Outcome, Trial

PUBLISHED = "The paper's figure"


class Cell(NamedTuple):
    """One model, method, threat and budget, over the photos."""

    victim: Victim
    series: Series
    budget: int
    rows: list[Outcome]
    fewest: list[str]  # each photo's fewest tokens, where they are known

    @property
    def method(self) -> str:
        course = self.rows[0].course
        return self.series.title + f" ({course})" * bool(course)

    @property
    def standing(self) -> int:
        return sum(not row.broken for row in self.rows)

    @property
    def accuracy(self) -> str:
        return percent(self.standing, len(self.rows))

    @property
    def correct(self) -> int:
        return sum(row.clean_correct for row in self.rows)

    @property
    def clean(self) -> str:
        return percent(self.correct, len(self.rows))


def collect(
    folder: Folder, victims: Sequence[Victim], all_series: Sequence[Series], samples: Sequence[Sample]
) -> tuple[list[Cell], int]:
    """The cells, and the number of unfinished trials. Those are left out whole, so as to bias no figure."""
    cells = []
    unfinished = 0
    for victim, series in product(victims, all_series):
        trials = [trial for sample in samples if folder.is_finished(trial := Trial(victim, series, sample))]
        unfinished += len(samples) - len(trials)
        for budget in series.budgets if trials else ():
            outcomes = [outcome for trial in trials if (outcome := folder.outcome(trial, budget))]
            fewest = [folder.row(trial, budget).get("fewest", "") for trial in trials]
            cells.append(Cell(victim, series, budget, outcomes, fewest))
    return cells, unfinished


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
            f"{sum(row.passes for row in cell.rows) / len(cell.rows):.1f}",
            f"{sum(row.seconds for row in cell.rows):.1f}",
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
    for victim, series, budget, outcomes, fewest in cells:
        if budget == series.budgets[0]:
            pairs = zip(fewest, outcomes, strict=True)
            counts = [int(count) if count.isdecimal() else math.inf for count, row in pairs if row.clean_correct]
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
