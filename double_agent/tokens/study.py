"""Runs a model's experiments over the photos, saving each outcome, by the solver's own work folder and jobs."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import Sample
from double_agent.solution import Work, count_workers, fingerprint, in_halves, run_jobs, say, sha256, true_fp32
from double_agent.tokens.attack import HEATS, Threat, attack_batch

Outcome = dict[str, Any]  # clean_correct, broken, changed (patches), passes, seconds, and the image if broken


class Series(NamedTuple):
    """One method and threat at rising budgets. A break carries up to the larger ones."""

    method: str
    threat: Threat
    budgets: tuple[int, ...]
    fewest: bool = False

    @property
    def title(self) -> str:
        return self.method + " --unclipped" * self.threat.unclipped

    @property
    def stages(self) -> int:
        return len(self.budgets) + self.fewest


class Finding(NamedTuple):
    victim: Victim
    series: Series
    sample: Sample
    names: list[str]  # in the work folder: an outcome for each budget, and then the fewest tokens'


class ModelStudy:
    def __init__(self, victim: Victim, samples: Sequence[Sample], work: Work, device: torch.device) -> None:
        self.victim, self.samples, self.work, self.device = victim, samples, work, device
        self.network = Network(victim, device)
        self.hashes = {sample: sha256(sample.path) for sample in samples}
        self.faulty: set[Sample] = set()

    def finding(self, series: Series, sample: Sample) -> Finding:
        facts = self.network.digest, self.victim.config, HEATS, self.hashes[sample], sample.idx, sample.label
        chain = [*series.budgets, "fewest"]
        names = [fingerprint(facts, series.method, series.threat, chain[: i + 1]) for i in range(series.stages)]
        return Finding(self.victim, series, sample, names)

    def attack(self, series: Series, crops: Tensor, labels: Tensor, tokens: list[int]) -> Iterator[Outcome]:
        started, budgets, step = time.monotonic(), labels.new_tensor(tokens), self.victim.paper_step()
        network, threat, clock = self.network, series.threat, self.work.clock
        result = attack_batch(network, crops, labels, budgets, threat, series.method, step, clock, network.quick)
        changed = threat.changed(crops, result.images)
        seconds_a_pass = (time.monotonic() - started) / int(result.passes.sum())
        for image, clean_correct, broken, passes, count in zip(*result, changed, strict=True):
            kept = image if series.threat.unclipped else (image * 255).round().byte()
            yield {
                "clean_correct": bool(clean_correct),
                "broken": bool(broken),
                "changed": int(count),
                "passes": int(passes),
                "seconds": seconds_a_pass * int(passes),
                "image": kept.to("cpu", copy=True) if broken else None,
            }

    def fewest(self, series: Series, crops: Tensor, labels: Tensor, best: list[Outcome], held: list[int]) -> None:
        """Double the tokens until a photo breaks, then bisect. `held` has the most that each has withstood."""
        most = series.threat.patches(*self.victim.size)
        while True:
            gaps = [(o["changed"] if o["broken"] else most + 1) - low for o, low in zip(best, held, strict=True)]
            if not (rows := [i for i, gap in enumerate(gaps) if gap > 1]):
                return
            tries = [held[i] + gaps[i] // 2 if best[i]["broken"] else min(2 * held[i], most) for i in rows]
            for i, tokens, new in zip(rows, tries, self.attack(series, crops[rows], labels[rows], tries), strict=True):
                spent = {cost: best[i][cost] + new[cost] for cost in ("passes", "seconds")}
                best[i], held[i] = (new | spent, held[i]) if new["broken"] else (best[i] | spent, tokens)

    def run_batch(self, series: Series, samples: Sequence[Sample]) -> None:
        crops = torch.stack([self.victim.crop(sample.path) for sample in samples]).to(self.device) / 255
        labels = torch.tensor([sample.label for sample in samples], device=self.device)
        carried: list[Outcome] = [{"broken": False} for _ in samples]
        held, every = [0] * len(samples), range(len(samples))
        for stage, names in enumerate(zip(*(self.finding(series, sample).names for sample in samples), strict=True)):
            saved = [self.work.load(name) for name in names]
            outcomes = [saved[i] or carried[i] | {"passes": 0, "seconds": 0} for i in every]
            if stage == len(series.budgets):
                self.fewest(series, crops, labels, outcomes, [2**62 if saved[i] else held[i] for i in every])
            else:
                tokens = self.victim.tokens(series.budgets[stage])
                if rows := [i for i in every if not saved[i] and not carried[i]["broken"]]:
                    attacks = self.attack(series, crops[rows], labels[rows], [tokens] * len(rows))
                    for i, outcome in zip(rows, attacks, strict=True):
                        outcomes[i] = outcome
                held = [held[i] if outcomes[i]["broken"] else tokens for i in every]
            for name, before, outcome in zip(names, saved, outcomes, strict=True):
                if not before:
                    self.work.save(name, outcome)
            carried = outcomes

    def fail(self, sample: Sample, reason: str) -> None:
        if sample not in self.faulty:
            self.faulty.add(sample)
            say(f"warning: skipping photo {sample.idx} on {self.victim.spec}: {reason}")

    def run(self, all_series: Sequence[Series], batch_size: int, quiet: bool) -> list[Finding]:
        """Attacks this rank's photos, and gives the names of every rank's outcomes."""
        ours = self.samples[self.work.rank :: self.work.ranks]
        workers = count_workers(self.device)
        size = max(1, min(batch_size, -(-len(ours) // workers)))

        def job(series: Series, samples: Sequence[Sample]) -> None:
            in_halves(partial(self.run_batch, series), samples, self.fail)
            bar.update(len(samples))

        jobs = [partial(job, series, ours[i : i + size]) for series in all_series for i in range(0, len(ours), size)]
        hidden = quiet or self.work.rank > 0
        with (
            tqdm(desc=self.victim.name, total=len(ours) * len(all_series), leave=False, disable=hidden) as bar,
            true_fp32(),
        ):
            run_jobs(jobs, max(1, min(workers, len(jobs))), self.work.clock)
        return [self.finding(series, sample) for series in all_series for sample in self.samples]
