"""Runs a model's experiments over the photos, saving each outcome, by the solver's own work folder and jobs."""

import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from double_agent import decay
from double_agent.inputs import attention
from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import Sample
from double_agent.solution import (
    Clock,
    Crew,
    Engine,
    Status,
    Team,
    Work,
    code_fingerprint,
    convolutions_in,
    fingerprint,
    say,
    sha256,
)
from double_agent.tokens import attack, batch, paper, race
from double_agent.tokens.attack import Series, TokenResult, attack_batch

# It has clean_correct, broken, changed (patches), passes, seconds, and if broken the image and led_to.
Outcome = dict[str, Any]


class Finding(NamedTuple):
    victim: Victim
    series: Series
    sample: Sample
    names: list[str]  # in the work folder: an outcome for each budget, and then the fewest tokens'


class ModelStudy:
    def __init__(self, victim: Victim, samples: Sequence[Sample], work: Work, clock: Clock) -> None:
        self.victim, self.samples, self.work, self.clock = victim, samples, work, clock
        network = Network(victim)
        self.network_on = cache(network.on)
        self.attentive = attention.with_attention(network, torch.zeros(1, 3, *victim.size)).attention is not None
        code = [code_fingerprint(vars(module)) for module in (attack, batch, race, paper, attention, decay)]
        self.facts = network.digest, victim.architecture, victim.config, code
        self.hashes = {sample: sha256(sample.path) for sample in samples}

    def finding(self, series: Series, sample: Sample) -> Finding:
        facts = self.facts, self.hashes[sample], sample.idx, sample.label, sample.in_split
        chain = [*series.budgets, "fewest"]
        names = [fingerprint(facts, series.method, series.threat, chain[: i + 1]) for i in range(series.stages)]
        return Finding(self.victim, series, sample, names)

    def attack(
        self, engine: Engine, series: Series, crops: Tensor, labels: Tensor, tokens: list[int]
    ) -> Iterator[Outcome]:
        started, budgets = time.monotonic(), labels.new_tensor(tokens)
        network, threat = self.network_on(engine), series.threat
        step = torch.tensor(paper.step_for(self.victim, threat))
        quick = network.quick if engine.dtype == torch.bfloat16 else None
        result = attack_batch(network, crops, labels, budgets, threat, series.method, step, self.clock, quick)
        changed = threat.changed(crops, result.images).cpu()
        with torch.no_grad():
            broken = result.broken.nonzero()[:, 0]
            classes = network(result.images[broken]).argmax(1).tolist() if len(broken) else []
        led_to = iter(classes)
        result = TokenResult(*(column.cpu() for column in result))
        seconds_a_pass = (time.monotonic() - started) / int(result.passes.sum())
        for image, clean_correct, broken, passes, count in zip(*result, changed, strict=True):
            kept = image if series.threat.unclipped else (image * 255).round().byte()
            yield {
                "clean_correct": bool(clean_correct),
                "broken": bool(broken),
                "changed": int(count),
                "course": "" if series.method == "paper" else "attention" if self.attentive else "sieve",
                "passes": int(passes),
                "seconds": seconds_a_pass * int(passes),
                "image": kept.clone() if broken else None,
                "led_to": next(led_to) if broken else None,
            }

    def fewest(
        self, engine: Engine, series: Series, crops: Tensor, labels: Tensor, best: list[Outcome], held: list[int]
    ) -> None:
        """Double the tokens until a photo breaks, then bisect. `held` has the most that each has withstood."""
        most = series.threat.patches(*self.victim.size)
        while True:
            gaps = [(o["changed"] if o["broken"] else most + 1) - low for o, low in zip(best, held, strict=True)]
            if not (rows := [i for i, gap in enumerate(gaps) if gap > 1]):
                return
            tries = [held[i] + gaps[i] // 2 if best[i]["broken"] else min(2 * held[i], most) for i in rows]
            for i, tokens, new in zip(
                rows, tries, self.attack(engine, series, crops[rows], labels[rows], tries), strict=True
            ):
                spent = {cost: best[i][cost] + new[cost] for cost in ("passes", "seconds")}
                best[i], held[i] = (new | spent, held[i]) if new["broken"] else (best[i] | spent, tokens)

    def run_batch(self, series: Series, engine: Engine, samples: Sequence[Sample]) -> None:
        crops = torch.stack([self.victim.crop(sample.image()) for sample in samples]).to(engine.device)
        labels = torch.tensor([sample.label for sample in samples], device=engine.device)
        carried: list[Outcome] = [{"broken": False} for _ in samples]
        held, every = [0] * len(samples), range(len(samples))
        for stage, names in enumerate(zip(*(self.finding(series, sample).names for sample in samples), strict=True)):
            saved = [self.work.load(name) for name in names]
            outcomes = [saved[i] or carried[i] | {"passes": 0, "seconds": 0} for i in every]
            if stage == len(series.budgets):
                self.fewest(engine, series, crops, labels, outcomes, [2**62 if saved[i] else held[i] for i in every])
            else:
                tokens = self.victim.tokens(series.budgets[stage])
                if rows := [i for i in every if not saved[i] and not carried[i]["broken"]]:
                    attacks = self.attack(engine, series, crops[rows], labels[rows], [tokens] * len(rows))
                    for i, outcome in zip(rows, attacks, strict=True):
                        outcomes[i] = outcome
                held = [held[i] if outcomes[i]["broken"] else tokens for i in every]
            for name, before, outcome in zip(names, saved, outcomes, strict=True):
                if not before:
                    self.work.save(name, outcome)
            carried = outcomes

    def run(self, all_series: Sequence[Series], crew: Crew, team: Team, status: Status) -> list[Finding]:
        """Attacks this rank's photos, and gives the names of every rank's outcomes."""
        ours = self.samples[team.rank :: team.size]
        done: list[Sample] = []

        def job(series: Series, engine: Engine, samples: Sequence[Sample]) -> None:
            self.run_batch(series, engine, samples)
            done.extend(samples)
            status.update(f"{self.victim.name}: {len(done)} of {len(ours) * len(all_series)} attacks")

        batches = [part for worker in range(crew.workers) for part in crew.pack(ours[worker :: crew.workers])]
        with convolutions_in("ieee"):
            faults = crew.run([(partial(job, series), part) for series in all_series for part in batches])
        for sample, reason in dict(faults).items():
            say(f"warning: skipping photo {sample.idx} on {self.victim.spec}: {reason}")
        return [self.finding(series, sample) for series in all_series for sample in self.samples]
