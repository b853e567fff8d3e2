"""`double-agent fool`: checks the request, labels the photos, runs the attack, and tells the results."""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from double_agent.inputs.classes import find_class
from double_agent.inputs.models import RESNET_18, VIT_TINY, Victim, shared_classes
from double_agent.inputs.photos import Sample, doubt_labels, read_photos
from double_agent.pair.fool import figures
from double_agent.pair.fool.attack import Attack
from double_agent.pair.fool.models import Pair, Wish
from double_agent.pair.fool.results import FIGURE, TABLE, Folder, Result
from double_agent.solution import (
    EFFORTS,
    Clock,
    Crew,
    InputError,
    Saver,
    Settings,
    Status,
    Team,
    convolutions_in,
    pick_device,
    run_rounds,
    say,
    show,
    stop_on_signals,
    usual_room,
)
from double_agent.table import table

GPU_BATCH = 16
EXIT_SECONDS = 3  # of the time limit, for the figures and the exit
WRITING_LOOKS = 6  # a round's last step, and the check and the writing of its pictures, take this many first looks


def probability(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a probability below 1, such as 0.9")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", type=Path, help="one photo, a folder of them, class folders or a split")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the PNG files and results.csv")
    model: dict[str, Any] = {"action": "append", "metavar": "NAME[=CHECKPOINT]"}
    add("--fool", **model, help="a timm model (default: the contest's ViT-Tiny)")
    add("--keep", **model, help="another, or none (default: the contest's ResNet-18)")
    add(
        "--target", metavar="CLASS", help="what the fooled model must say, by number or name (default: any wrong class)"
    )
    add("--confidence", type=probability, metavar="P", help="the least probability of that class, such as 0.9")
    add("--effort", choices=EFFORTS, default="normal", help="default: normal")
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="default: inf")
    add("--device", help="such as cpu, cuda or mps (default: the best there is)")
    add("--quiet", action="store_true", help="hide the progress")


def chosen_models(args: argparse.Namespace) -> list[str]:
    """The fooled model, and the kept one if there is one."""
    fooled = args.fool or [VIT_TINY]
    kept = [spec for spec in args.keep or [RESNET_18] if spec.lower() != "none"]
    for option, specs in (("--fool", fooled), ("--keep", kept)):
        if len(specs) > 1:
            raise InputError(f"{option} takes one model, not {' and '.join(specs)}; run them into a folder each")
    return fooled + kept


def describe(results: Sequence[Result], folder: Folder, specs: Sequence[str]) -> str:
    right = [result for result in results if result.clean_correct]
    norms = [result.norm for result in right if result.fooled and result.norm is not None]
    lines = [f"fooled: {len(norms)} of {len(right)}"]
    if len(right) < len(results):
        lines.append(f"wrong before any attack: {len(results) - len(right)}")
    if len(results) == len(norms) == 1:
        (result,) = results
        guesses = zip(specs, result.before, result.after, strict=True)
        names = folder.class_names
        rows = [[spec, *(f"{names[g.label]}, {g.confidence:.1%}" for g in both)] for spec, *both in guesses]
        picture = folder.paths[result.sample.idx]
        lines = [table(["Model", "Before", "After"], rows), f"norm: {norms[0]:.3g}", f"wrote {picture}"]
    elif norms:
        lines.append(f"median norm: {median(norms):.3g} (L2, with values in [0, 1])")
    return "\n".join([*lines, f"wrote {folder.out / TABLE} and {FIGURE}"])


def run_attack(attack: Attack, samples: Sequence[Sample], crew: Crew, team: Team, status: Status) -> None:
    """From the first look at the photos to the last save."""
    ledger = attack.folder.ledger
    faults = crew.run([(attack.look, [sample]) for sample in samples], partial(status.update, attack.describe))
    for sample, reason in faults:
        say(f"warning: skipping {sample.source}: {reason}")
    ledger.refuse_changed(attack.changed)
    if not attack.tasks:
        raise InputError("no photo is left to attack" if crew.clock.left() > 0 else "no photo was reached in time")
    accepted = [any(guess.label == r.sample.label for guess in r.before) for r in attack.results.values()]
    doubt_labels(sum(accepted), len(accepted))
    ledger.clear_drafts()
    ledger.save(team)
    saver = Saver(partial(ledger.save, team))

    def meanwhile() -> None:
        status.update(attack.describe)
        saver.now_and_then()

    crew.clock.deadline -= WRITING_LOOKS * attack.slowest_look
    tasks = [attack.tasks[idx] for idx in sorted(attack.tasks)]
    run_rounds(tasks, attack.play, crew, meanwhile)
    status.clear()
    ledger.save(team)
    for task in tasks:
        if task.fault:
            say(f"warning: giving up on {task.photo.source}: {task.fault}")


def run(args: argparse.Namespace) -> int:
    Settings(time_limit=args.time_limit)  # refuses a bad limit
    specs = chosen_models(args)
    victims = [Victim.parse(spec) for spec in specs]
    if args.out.resolve() == args.photos.resolve():
        raise InputError("the results would mix with the photos; choose another --out")
    photos = read_photos(args.photos, shared_classes(victims), args.out)
    target = None if args.target is None else find_class(args.target, photos.names)
    folder = Folder(args.out, photos, specs, Wish(target, args.confidence or None))
    clock = Clock(args.started + args.time_limit - EXIT_SECONDS)
    team = Team(args.out / TABLE, clock)
    if team.size > 1:
        raise InputError("fool runs as one process, without torchrun")
    crew = Crew(pick_device(args.device), clock, lambda where: min(usual_room(where), GPU_BATCH))
    attack = Attack(Pair(victims), folder, args.effort, clock)
    for fault in photos.faults:
        say(f"warning: skipping {fault}")
    args.out.mkdir(parents=True, exist_ok=True)

    with stop_on_signals(clock), team, crew, convolutions_in("ieee"):
        if not args.quiet:
            say(f"attacking on {crew.engines[0]}")
        run_attack(attack, photos.samples, crew, team, Status(args.quiet))
        figures.draw(attack.examples, args.out)
    results = list(attack.results.values())
    missed = len(photos.samples) - len(attack.left_out) - sum(result.norm is not None for result in results)
    if missed:
        say(f"warning: {missed} of {len(photos.samples)} photos have no verdict from this run")
    show(describe(results, folder, specs))
    given_up = any(task.fault for task in attack.tasks.values())
    return 1 if missed or given_up or photos.faults or clock.interrupted else 0
