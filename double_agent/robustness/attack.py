"""The search on one model's crops. Each photo's norm goes into the table as it comes."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from statistics import median

import torch
from torch import Tensor

from double_agent.inputs.classifier import check_failures, slope_of
from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import Sample
from double_agent.ledger import Ledger
from double_agent.pair.agents import Forms, pursue
from double_agent.pair.goal import Goal
from double_agent.pair.search import Pixels, search
from double_agent.solution import EFFORTS, Engine, Status, indices, stack_deltas
from double_agent.study.command import Placed, Study, Work, naming

TABLE = "norms.csv"
COLUMNS = ("model", "index", "source", "label", "clean_correct", "norm", "led_to", "effort", "seconds", "weights")


class Norms:
    """A row for each model and photo."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.effort = study.args.effort
        settings = [{"model": victim.spec} for victim in study.victims]
        self.ledger = Ledger(study.args.out / TABLE, COLUMNS, settings, study.photos.samples, naming)

    def known(self, victim: Victim, sample: Sample, least_effort: str) -> float | None:
        """The photo's norm, if it is for these weights and this label, and was sought this hard."""
        row = self.ledger.get({"model": victim.spec}, sample)
        enough = list(EFFORTS)[list(EFFORTS).index(least_effort) :]
        with suppress(ValueError):  # the user may have edited the row
            if self.study.is_current(row, victim, sample) and row["effort"] in enough:
                norm = float(row["norm"])
                return norm if norm >= 0 else None  # NaN is no norm either
        return None

    def of(self, victim: Victim) -> list[float]:
        """Of the photos that are finished. It is 0 for a photo that the model gets wrong as it is."""
        norms = (self.known(victim, sample, self.effort) for sample in self.study.photos.samples)
        return [norm for norm in norms if norm is not None]

    def work(self, victim: Victim, placed: Placed, samples: list[Sample]) -> Work:
        due = [sample for sample in samples if self.known(victim, sample, self.effort) is None]
        return [(partial(self.run_batch, victim, placed), due)]

    def run_batch(self, victim: Victim, placed: Placed, engine: Engine, samples: Sequence[Sample]) -> None:
        started = time.monotonic()
        network = placed(engine)
        crops, labels = self.study.batch_of(victim, samples, self.ledger, engine)
        delta = self.smallest_changes(network, crops, labels)
        self.study.clock.spend(0)  # a search that was cut short is no result
        with torch.no_grad():
            classes = network(crops + delta).argmax(1)
        check_failures(network, crops[classes == labels])
        norms = delta.flatten(1).norm(dim=1).masked_fill(classes == labels, torch.inf)
        seconds = (time.monotonic() - started) / len(samples)
        for sample, norm, led_to in zip(samples, norms.tolist(), classes.tolist(), strict=True):
            self.record(victim, sample, norm, led_to, seconds)

    def smallest_changes(self, network: Network, crops: Tensor, labels: Tensor) -> Tensor:
        """Zeros where the model is wrong already, and where the search fails. It runs in fp32 on any machine."""
        classes, slope = first_look(network, crops)
        delta = torch.zeros_like(crops)
        if len(right := indices(classes == labels)):
            forms = Forms(network, slope or network.slope, head=network.head())
            problem = pursue([forms], Pixels(crops[right]), Goal(labels[right]), self.study.clock)
            tasks = search(problem, self.effort, None, len(right), Status(quiet=True))
            delta[right] = stack_deltas(problem, [task.answer for task in tasks]).view(-1, *crops.shape[1:])
        return delta

    def record(self, victim: Victim, sample: Sample, norm: float, led_to: int, seconds: float) -> None:
        cells = {
            "label": sample.label,
            "clean_correct": int(norm > 0),
            "effort": self.effort,
            "seconds": round(seconds, 3),
            "weights": self.study.weights[victim.spec],
        }
        earlier = self.known(victim, sample, "fast")
        if earlier is None or norm < earlier:  # more effort never makes a norm larger
            cells |= {"norm": f"{norm:.6g}", "led_to": self.study.photos.names[led_to] * (led_to != sample.label)}
        self.ledger.put({"model": victim.spec}, sample, cells)


def first_look(network: Network, crops: Tensor) -> tuple[Tensor, float]:
    """Each crop's class, and how far a unit of norm moves the logits."""
    leaf = crops.clone().requires_grad_()
    logits = network(leaf)
    return logits.argmax(1), median(slope_of(logits, leaf).flatten(1).norm(dim=1).tolist())
