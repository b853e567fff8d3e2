"""A study's folder, which it writes as it goes and goes on from: attacks.csv, and the pictures that it names."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torchvision.transforms.functional as TF
from torch import Tensor

from double_agent.inputs.models import Victim
from double_agent.inputs.photos import Sample
from double_agent.ledger import Ledger, Row, printable
from double_agent.solution import InputError, read_pixels
from double_agent.study.command import Study, naming
from double_agent.study.summary import check_summary
from double_agent.tokens.attack import Series

TABLE = "attacks.csv"
TITLE = "# Token attacks"
MARK = "double-agent tokens"  # in every PNG that we write
COMPANIONS = ("budget.png", "patch_size.png", "examples.png")
COLUMNS = (
    *("model", "method", "patch", "budget", "tokens", "linf", "unclipped", "index", "label"),
    *("clean_correct", "broken", "changed", "passes", "seconds", "image", "source"),
)


class Outcome(NamedTuple):
    """Of one attack on one photo."""

    clean_correct: bool
    broken: bool
    changed: int  # patches
    passes: int
    seconds: float
    led_to: str  # the broken model's class
    course: str  # which form of the race ran
    image: Tensor | None = None  # of the break, where it is at hand


class Trial(NamedTuple):
    """One model, series and photo: a row for each budget."""

    victim: Victim
    series: Series
    sample: Sample


def setting_of(victim: Victim, series: Series, budget: int) -> dict[str, object]:
    """The cells that say which attack a row is."""
    threat = series.threat
    cells = victim.spec, series.method, threat.patch, budget, threat.linf or "", int(threat.unclipped)
    return dict(zip(("model", "method", "patch", "budget", "linf", "unclipped"), cells, strict=True))


def outcome_of(row: Row) -> Outcome | None:
    with suppress(KeyError, ValueError):
        correct, broken, changed, passes = (int(row[name]) for name in Outcome._fields[:4])
        texts = row.get("led_to", ""), row.get("course", "")
        return Outcome(bool(correct), bool(broken), changed, passes, float(row["seconds"]), *texts)
    return None


class Folder:
    """It refuses, before any attack, a study that would destroy something."""

    def __init__(self, study: Study, all_series: Sequence[Series]) -> None:
        self.study = study
        self.out = out = study.args.out
        self.save_images = study.args.save_images
        settings = [setting_of(v, s, budget) for v, s in product(study.victims, all_series) for budget in s.budgets]
        self.ledger = Ledger(out / TABLE, COLUMNS, settings, study.photos.samples, naming)
        if not all_series[0].fewest and any(row.get("fewest_passes") for row in self.ledger.rows.values()):
            raise InputError(f"{out / TABLE} has the fewest tokens too; add --fewest, or choose another --out")
        check_summary(out, TITLE)
        for name in COMPANIONS:
            if (out / name).exists() and not (out / TABLE).exists():
                raise InputError(f"{out / name} is not a token study's, so it is left as it is; choose another --out")

    def row(self, trial: Trial, budget: int) -> Row:
        return self.ledger.get(setting_of(trial.victim, trial.series, budget), trial.sample)

    def lacks_picture(self, trial: Trial, row: Row, column: str) -> bool:
        return self.save_images and not trial.series.threat.unclipped and not self.ledger.picture(row, column)

    def is_current(self, trial: Trial, row: Row) -> bool:
        return self.study.is_current(row, trial.victim, trial.sample)

    def adopt(self, trial: Trial, budget: int) -> None:
        """A row that does not name its weights has proved to hold for these."""
        cells = {"weights": self.study.weights[trial.victim.spec]}
        self.ledger.put(setting_of(trial.victim, trial.series, budget), trial.sample, cells)

    def outcome(self, trial: Trial, budget: int) -> Outcome | None:
        """What the row says, if it is for these weights and this label, and has all that was asked for."""
        row = self.row(trial, budget)
        outcome = outcome_of(row)
        if not outcome or not self.is_current(trial, row):
            return None
        return None if outcome.broken and self.lacks_picture(trial, row, "image") else outcome

    def has_fewest(self, trial: Trial) -> bool:
        def has_it(row: Row) -> bool:
            found = row.get("fewest", "").isdecimal()
            return bool(row.get("fewest_passes")) and not (found and self.lacks_picture(trial, row, "fewest_image"))

        return all(has_it(self.row(trial, budget)) for budget in trial.series.budgets)

    def is_finished(self, trial: Trial) -> bool:
        whole = all(self.outcome(trial, budget) for budget in trial.series.budgets)
        return whole and (not trial.series.fewest or self.has_fewest(trial))

    def image(self, trial: Trial, budget: int) -> Tensor | None:
        if path := self.ledger.picture(self.row(trial, budget), "image"):
            with suppress(InputError):
                return read_pixels(path) / 255
        return None

    def save_image(self, trial: Trial, stage: str, outcome: Outcome, earlier: Path | None) -> str:
        """The PNG's path from the folder. A row that had a picture keeps one, whether or not this run asks for them."""
        victim, series, sample = trial
        if outcome.image is None or series.threat.unclipped or not (self.save_images or earlier):
            return earlier.relative_to(self.out).as_posix() if earlier and outcome.broken else ""
        model = re.sub(r"[^\w.]", "_", victim.name)
        model += f"-{hashlib.sha256(printable(victim.spec).encode()).hexdigest()[:6]}" * bool(victim.checkpoint)
        setting = f"{series.method}-patch{series.threat.patch}" + f"-linf{series.threat.linf}" * bool(
            series.threat.linf
        )
        path = earlier or self.ledger.new_picture(f"{model}/{setting}-{stage}/{sample.idx}")
        self.ledger.save_picture(path, TF.to_pil_image((outcome.image * 255).round().byte()), MARK)
        return path.relative_to(self.out).as_posix()

    def record(self, trial: Trial, budget: int, outcome: Outcome) -> None:
        victim, series, sample = trial
        row = self.row(trial, budget)
        cells = {
            "tokens": victim.tokens(budget),
            "label": sample.label,
            "clean_correct": int(outcome.clean_correct),
            "broken": int(outcome.broken),
            "changed": outcome.changed,
            "passes": outcome.passes,
            "seconds": round(outcome.seconds, 3),
            "image": self.save_image(trial, f"budget{budget}", outcome, self.ledger.picture(row, "image")),
            "led_to": outcome.led_to,
            "course": outcome.course,
            "weights": self.study.weights[victim.spec],
        }
        if row.get("fewest_passes") and not self.is_current(trial, row):
            cells |= {"fewest": "", "fewest_passes": ""}
        self.ledger.put(setting_of(victim, series, budget), sample, cells)

    def record_fewest(self, trial: Trial, outcome: Outcome) -> None:
        victim, series, sample = trial
        earlier = self.ledger.picture(self.row(trial, series.budgets[0]), "fewest_image")
        image = self.save_image(trial, "fewest", outcome, earlier)
        cells = {"fewest": outcome.changed if outcome.broken else "", "fewest_passes": outcome.passes}
        for budget in series.budgets:
            self.ledger.put(setting_of(victim, series, budget), sample, cells | {"fewest_image": image})
