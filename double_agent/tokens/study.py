"""One model's experiments over the photos. Each outcome goes into the study's folder as it comes."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from double_agent.inputs.attention import with_attention
from double_agent.inputs.models import Victim
from double_agent.inputs.photos import Sample
from double_agent.solution import Engine
from double_agent.study.command import Placed, Work
from double_agent.tokens import paper
from double_agent.tokens.attack import Series, attack_batch, verify
from double_agent.tokens.figures import Gallery
from double_agent.tokens.folder import Folder, Outcome, Trial, outcome_of


class ModelStudy:
    def __init__(self, victim: Victim, network_on: Placed, folder: Folder, gallery: Gallery) -> None:
        self.victim = victim
        self.network_on = network_on
        self.folder = folder
        self.gallery = gallery
        self.clock = folder.study.clock
        self.race_course = ""

    @torch.no_grad()
    def course(self, engine: Engine, method: str) -> str:
        """Which form of the race this model gets."""
        if method == "race" and not self.race_course:
            blank = torch.zeros(1, 3, *self.victim.size, device=engine.device)
            attention = with_attention(self.network_on(engine), blank).attention
            self.race_course = "sieve" if attention is None else "attention"
        return self.race_course if method == "race" else ""

    @torch.no_grad()
    def class_of(self, engine: Engine, image: Tensor) -> str:
        return self.gallery.class_names[int(self.network_on(engine)(image[None]).argmax())]

    def attack(
        self, engine: Engine, series: Series, crops: Tensor, labels: Tensor, tokens: list[int]
    ) -> Iterator[Outcome]:
        started = time.monotonic()
        network = self.network_on(engine)
        step = torch.tensor(paper.step_for(self.victim, series.threat))
        quick = network.quick if engine.dtype == torch.bfloat16 else None
        budgets = labels.new_tensor(tokens)
        result = attack_batch(network, crops, labels, budgets, series.threat, series.method, step, self.clock, quick)
        changed = series.threat.changed(crops, result.images)
        seconds_a_pass = (time.monotonic() - started) / int(result.passes.sum())
        columns = (column.tolist() for column in (result.clean_correct, result.broken, changed, result.passes))
        course = self.course(engine, series.method)
        for image, correct, broken, count, passes in zip(result.images, *columns, strict=True):
            outcome = Outcome(correct, broken, count, passes, seconds_a_pass * passes, "", course)
            yield (
                outcome._replace(led_to=self.class_of(engine, image), image=image.cpu().clone()) if broken else outcome
            )

    def earlier(self, engine: Engine, trial: Trial, budget: int, crop: Tensor, label: Tensor) -> Outcome | None:
        """What the folder has already. A row of format 1 or 2 names no weights, so its picture must prove it."""
        image = self.folder.image(trial, budget)
        if outcome := self.folder.outcome(trial, budget):
            return outcome._replace(image=image)
        row = self.folder.row(trial, budget)
        if row.get("weights") or not (outcome := outcome_of(row)) or image is None or image.shape != crop.shape:
            return None
        tokens = label.new_tensor([self.victim.tokens(budget)])
        placed = image.to(engine.device)
        if not verify(self.network_on(engine), crop[None], placed[None], label[None], tokens, trial.series.threat):
            return None
        self.folder.adopt(trial, budget)
        course = self.course(engine, row["method"])
        return outcome._replace(image=image, led_to=self.class_of(engine, placed), course=course)

    def fewest(
        self, engine: Engine, series: Series, crops: Tensor, labels: Tensor, best: list[Outcome], held: list[int]
    ) -> list[Outcome]:
        """Double the tokens until a photo breaks, then bisect. `held` has the most that each has withstood."""
        most = series.threat.patches(*self.victim.size)
        best = [outcome._replace(passes=0) for outcome in best]
        held = list(held)
        while True:
            gaps = [(o.changed if o.broken else most + 1) - low for o, low in zip(best, held, strict=True)]
            if not (rows := [i for i, gap in enumerate(gaps) if gap > 1]):
                return best
            tries = [held[i] + gaps[i] // 2 if best[i].broken else min(2 * held[i], most) for i in rows]
            attacks = self.attack(engine, series, crops[rows], labels[rows], tries)
            for i, tokens, new in zip(rows, tries, attacks, strict=True):
                best[i] = (new if new.broken else best[i])._replace(passes=best[i].passes + new.passes)
                held[i] = held[i] if new.broken else tokens

    def run_batch(self, series: Series, engine: Engine, samples: Sequence[Sample]) -> None:
        trials = [Trial(self.victim, series, sample) for sample in samples]
        crops, labels = self.folder.study.batch_of(self.victim, samples, self.folder.ledger, engine)
        latest: dict[int, Outcome] = {}
        held = [0] * len(trials)
        for budget in series.budgets:
            tokens = self.victim.tokens(budget)
            carried = {i: outcome._replace(passes=0, seconds=0) for i, outcome in latest.items() if outcome.broken}
            latest = dict(carried)
            for i, trial in enumerate(trials):
                if (known := self.earlier(engine, trial, budget, crops[i], labels[i])) and known.broken >= (
                    i in carried
                ):
                    latest[i] = known
            if rows := [i for i in range(len(trials)) if i not in latest]:
                attacks = self.attack(engine, series, crops[rows], labels[rows], [tokens] * len(rows))
                latest |= zip(rows, attacks, strict=True)
            for i, outcome in latest.items():
                self.folder.record(trials[i], budget, outcome)
                self.gallery.offer(trials[i], crops[i], outcome)
                held[i] = held[i] if outcome.broken else tokens

        if rows := [i for i, trial in enumerate(trials) if series.fewest and not self.folder.has_fewest(trial)]:
            so_far = [latest[i] for i in rows], [held[i] for i in rows]
            for i, outcome in zip(rows, self.fewest(engine, series, crops[rows], labels[rows], *so_far), strict=True):
                self.folder.record_fewest(trials[i], outcome)

    def work(self, all_series: Sequence[Series], samples: Sequence[Sample]) -> Work:
        def due(series: Series) -> list[Sample]:
            return [sample for sample in samples if not self.folder.is_finished(Trial(self.victim, series, sample))]

        return [(partial(self.run_batch, series), due(series)) for series in all_series]
