"""`double-agent fool`: checks the request, labels the photos, runs the attack, and writes the results."""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from double_agent.files import write_csv
from double_agent.inputs.models import RESNET_18, VIT_TINY, Victim, shared_classes
from double_agent.inputs.photos import UNLABELLED, Photos, Sample, read_photos
from double_agent.pair.fool import figures
from double_agent.pair.fool.attack import Attack, Pair
from double_agent.pair.fool.results import TABLE, Result, check_folder, image_names, keep_best, merged_rows, row_of
from double_agent.solution import (
    EFFORTS,
    Clock,
    Crew,
    Engine,
    InputError,
    Settings,
    Status,
    Work,
    convolutions_in,
    pick_device,
    say,
    show,
    stop_on_signals,
    usual_room,
)
from double_agent.table import table

GPU_BATCH = 16
EXIT_SECONDS = 4  # of the time limit, for the figures and the exit
WRITING_LOOKS = 2.5  # writing and checking the files takes this many times the first look at the photos


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", type=Path, help="one photo, a folder of them, class folders or a split")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the PNG files and results.csv")
    add("--fool", default=VIT_TINY, metavar="NAME[=CHECKPOINT]", help="a timm model (default: the contest's ViT-Tiny)")
    add("--keep", default=RESNET_18, metavar="NAME[=CHECKPOINT]", help="or none (default: the contest's ResNet-18)")
    add("--effort", choices=EFFORTS, default="normal", help="default: normal")
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="default: inf")
    add("--device", help="such as cpu, cuda or mps (default: the best there is)")
    add("--quiet", action="store_true", help="hide the progress")


def for_each(
    samples: Sequence[Sample], action: Callable[[Sample, Engine], None], crew: Crew
) -> list[tuple[Sample, str]]:
    return crew.run([(lambda engine, batch: action(batch[0], engine), [sample]) for sample in samples])


def look(photos: Photos, pair: Pair, crew: Crew, status: Status) -> tuple[dict[Sample, Result], int]:
    """By photo, its label and the models' first guesses. Also gives how many were left out since the models differ."""
    results = {}
    disputed = []

    def action(sample: Sample, engine: Engine) -> None:
        guesses = pair.guesses(sample.image(), engine)
        if sample.label == UNLABELLED and guesses[0].label != guesses[-1].label:
            opinions = (f"{v.spec} says {photos.names[g.label]}" for v, g in zip(pair.victims, guesses, strict=True))
            say(f"left out {sample.path}: {', '.join(opinions)}")
            return disputed.append(sample)
        if sample.label == UNLABELLED:
            sample = sample._replace(label=guesses[0].label)
        results[sample] = Result(sample, guesses, guesses, norm=None)
        status.update(f"looked at {len(results) + len(disputed)} of {len(photos.samples)} photos")

    warn(for_each(photos.samples, action, crew))
    return dict(sorted(results.items())), len(disputed)


def warn(faults: Sequence[tuple[Sample, str]]) -> None:
    for sample, reason in faults:
        say(f"warning: skipping {sample.source}: {reason}")


def write_pictures(looked: dict[Sample, Result], photos: Photos, attack: Attack, out: Path, crew: Crew) -> list[Result]:
    names = image_names(photos.samples)
    results = dict(looked)

    def action(sample: Sample, engine: Engine) -> None:
        photo = sample.image()
        result = looked[sample]._replace(norm=math.inf if attack.gave_up(sample) else None)
        try:
            found = attack.picture(sample, photo)
            results[sample] = keep_best(result, photo, found, out, names[sample.idx], attack.pair, engine)
        except OSError as error:  # a full disk is no fault of the device
            raise InputError(str(error)) from error

    warn(for_each(list(looked), action, crew))
    return list(results.values())


def describe(results: Sequence[Result], photos: Photos, specs: Sequence[str], out: Path) -> str:
    norms = [result.norm for result in results if result.image and result.norm is not None]
    lines = [f"fooled: {len(norms)} of {len(results)}"]
    if len(results) == 1 and results[0].image:
        (result,) = results
        guesses = zip(specs, result.before, result.after, strict=True)
        rows = [[spec, *(f"{photos.names[g.label]}, {g.confidence:.1%}" for g in both)] for spec, *both in guesses]
        lines = [table(["Model", "Before", "After"], rows), f"norm: {norms[0]:.3g}", f"wrote {out / result.image}"]
    elif norms:
        lines.append(f"median norm: {median(norms):.3g} (L2, with values in [0, 1])")
    return "\n".join([*lines, f"wrote {out / TABLE} and its figures"])


def run(args: argparse.Namespace) -> int:
    Settings(time_limit=args.time_limit)  # refuses a bad limit
    specs = [args.fool] if args.keep.lower() == "none" else [args.fool, args.keep]
    victims = [Victim.parse(spec) for spec in specs]
    if args.out.resolve() == args.photos.resolve():
        raise InputError("the results would mix with the photos; choose another --out")
    photos = read_photos(args.photos, shared_classes(victims), args.out)
    check_folder(args.out, photos.samples, specs)
    device = pick_device(args.device)
    pair = Pair(victims)
    if len(victims) == 2 and pair.facts[0] == pair.facts[1]:
        raise InputError(f"{args.fool} cannot be both fooled and kept; name another --keep, or --keep none")
    for fault in photos.faults:
        say(f"warning: skipping {fault}")
    args.out.mkdir(parents=True, exist_ok=True)

    clock = Clock(args.started + args.time_limit - EXIT_SECONDS)
    status = Status(args.quiet)
    work = Work(args.out / "results.work")
    crew = Crew(device, clock, lambda where: min(usual_room(where), GPU_BATCH))
    with stop_on_signals(clock), work, crew, convolutions_in("ieee"):
        if not args.quiet:
            say(f"attacking on {crew.engines[0]}")
        started = time.monotonic()
        looked, disputed = look(photos, pair, crew, status)
        if not looked:
            raise InputError("no photo is left to attack" if clock.left() > 0 else "no photo was reached in time")
        clock.deadline -= WRITING_LOOKS * (time.monotonic() - started)
        attack = Attack(pair, list(looked), args.effort, work)
        warn(attack.run(crew, status))

        crew.clock = Clock()  # what was found is written, whatever the time
        results = write_pictures(looked, photos, attack, args.out, crew)
        status.update("")
        rows = merged_rows(args.out, photos.samples, [row_of(result, specs, photos.names) for result in results])
        write_csv(args.out / TABLE, rows)
        figures.draw(results, [float(row["norm"]) for row in rows if row["norm"]], specs, photos.names, args.out)
        missed = len(photos.samples) - disputed - sum(result.norm is not None for result in results)
        if missed:
            say(f"warning: {missed} of {len(photos.samples)} photos have no verdict from this run")
        work.finish(done=attack.ended() and not clock.interrupted and all(r.norm is not None for r in results))
    show(describe(results, photos, specs, args.out))
    return 1 if missed or photos.faults or clock.interrupted else 0
