"""A study's options, its photos and models, and its run from the first model to the summary."""

import argparse
import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from double_agent.inputs.models import RESNET_18, VIT_TINY, Network, Victim, shared_classes
from double_agent.inputs.photos import UNLABELLED, Photos, Sample, doubt_labels, read_photos
from double_agent.ledger import Ledger, printable
from double_agent.solution import (
    Clock,
    Crew,
    Engine,
    InputError,
    Job,
    Saver,
    Status,
    Team,
    convolutions_in,
    pick_device,
    say,
    stop_on_signals,
)

DEFAULT_MODELS = (RESNET_18, VIT_TINY)
CPU_BATCH = 8
GPU_BATCH = 32

type Placed = Callable[[Engine], Network]  # a model, made ready for each engine that asks
type Work = list[tuple[Job, list[Sample]]]  # each attack on a model, with the photos that it has yet to have


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", type=Path, help="a contest split, or a folder of class folders")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the table, the summary and the figures")
    add("--model", action="append", metavar="NAME[=CHECKPOINT]", help="repeatable (default: the contest's two)")
    add("--limit", type=positive, metavar="N", help="a seeded sample of N photos")
    add("--seed", type=int, default=0, help="of that sample (default: 0)")
    add("--batch-size", type=positive, metavar="N", help=f"default: {CPU_BATCH} on a CPU, else {GPU_BATCH}")
    add("--device", help="such as cpu, cuda or mps (default: the best there is)")
    add("--quiet", action="store_true", help="hide the progress")


def choose_photos(args: argparse.Namespace, classes: int) -> Photos:
    """Those with labels, or a seeded sample of them."""
    photos = read_photos(args.photos, classes, args.out)
    samples = [sample for sample in photos.samples if sample.label != UNLABELLED]
    if not samples:
        raise InputError(
            f"the photos in {args.photos} have no labels: it needs a labels.json, or class folders named by number or "
            "by WordNet id, such as n01440764. `double-agent split` labels photos"
        )
    if loose := len(photos.samples) - len(samples):
        say(f"left out {loose} photos that are in no class folder")
    count = min(args.limit or len(samples), len(samples))
    return photos._replace(samples=sorted(random.Random(args.seed).sample(samples, count)))


def naming(sample: Sample) -> dict[str, object]:
    """The cells that say which photo a row is."""
    source = f"{sample.path.parent.name}/{sample.path.name}".lstrip("=+-@\t\r ")  # never a formula
    return {"index": sample.idx, "source": printable(source)}


class Study:
    """Making one checks the request, and writes nothing."""

    def __init__(self, args: argparse.Namespace, default_models: Sequence[str] = DEFAULT_MODELS) -> None:
        self.args = args
        self.victims = [Victim.parse(spec) for spec in dict.fromkeys(args.model or default_models)]
        self.photos = choose_photos(args, shared_classes(self.victims))
        for victim in self.victims:
            if victim.checkpoint:  # a mistake in it should show now, and not hours later
                Network(victim)
        self.weights: dict[str, str] = {}  # by spec, the digest of each model that has been loaded
        self.clock = Clock()
        self.device = pick_device(args.device)

    @property
    def loaded(self) -> list[Victim]:
        return [victim for victim in self.victims if victim.spec in self.weights]

    def is_current(self, row: dict[str, str], victim: Victim, sample: Sample) -> bool:
        """Whether a row is for these weights and this label."""
        return row.get("weights") == self.weights[victim.spec] and row["label"] == str(sample.label)

    def batch_of(
        self, victim: Victim, samples: Sequence[Sample], ledger: Ledger, engine: Engine
    ) -> tuple[Tensor, Tensor]:
        """The crops that the model sees, and their labels."""
        for sample in samples:
            ledger.check_unchanged(sample)
        crops = torch.stack([victim.crop(sample.image()) for sample in samples])
        return crops.to(engine.device), torch.tensor([sample.label for sample in samples], device=engine.device)

    def room_on(self, device: torch.device) -> int:
        return self.args.batch_size or (CPU_BATCH if device.type == "cpu" else GPU_BATCH)

    def run(
        self, ledger: Ledger, plan: Callable[[Victim, Placed, list[Sample]], Work], sum_up: Callable[[], int]
    ) -> int:
        """`plan` gives a model's work on some photos. `sum_up` writes the results, and counts what is unfinished."""
        for fault in self.photos.faults:
            say(f"warning: skipping {fault}")
        team = Team(ledger.path, self.clock)
        crew = Crew(self.device, self.clock, self.room_on)
        status = Status(self.args.quiet or team.rank > 0)
        saver = Saver(partial(ledger.save, team))
        self.args.out.mkdir(parents=True, exist_ok=True)
        with stop_on_signals(self.clock), team, crew, convolutions_in("ieee"):
            if not self.args.quiet:
                say(f"attacking on {crew.engines[0]}")
            for victim in takewhile(lambda _: not self.clock.interrupted, self.victims):
                if placed := self.load(victim):
                    work = plan(victim, placed, self.photos.samples[team.rank :: team.size])
                    attack_model(victim, work, crew, status, saver)
            self.device = crew.engines[0].device
            status.clear()
            ledger.save(team)
            team.gather(None)
            if team.rank > 0:
                return int(self.clock.interrupted)
            ledger.save(team)  # which reads the other ranks' rows
            ledger.clear_drafts()
            reached = {idx for _, idx in ledger.rows}
            accepted = {idx for (_, idx), row in ledger.rows.items() if row["clean_correct"] == "1"}
            doubt_labels(len(accepted), len(reached))
            unfinished = sum_up()
        return 1 if self.photos.faults or unfinished or self.clock.interrupted or self.loaded != self.victims else 0

    def load(self, victim: Victim) -> Placed | None:
        try:
            network = Network(victim)
        except InputError as error:
            say(f"warning: leaving out a model: {error}")
            return None
        self.weights[victim.spec] = network.digest
        return cache(network.on)


def attack_model(victim: Victim, work: Work, crew: Crew, status: Status, saver: Saver) -> None:
    jobs = [(job, batch) for job, samples in work for batch in crew.pack(samples)]
    done = 0

    def meanwhile() -> None:
        nonlocal done
        done += 1
        status.update(lambda: f"{victim.name}: {done} of {len(jobs)} batches")
        saver.now_and_then()

    for sample, reason in dict(crew.run(jobs, meanwhile)).items():
        say(f"warning: skipping photo {sample.idx} on {victim.spec}: {reason}")
