"""`double-agent bench`: methods side by side, each in a process of its own, scored by the evaluator."""

import argparse
import contextlib
import io
import json
import math
import multiprocessing
import shutil
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from double_agent.contest.baselines import BASELINES, run_baseline
from double_agent.contest.grader import IMITATIONS, PLAIN, Grader, Scorecard, read_whole_split
from double_agent.solution import EFFORTS, KINDS, InputError, Photo, Settings, add_model_options, say, solve
from double_agent.table import table

PUBLISHED_DDN: dict[str, Any] = {"method": "ddn", "time_limit": math.inf}
SOLVER_ROWS: dict[str, dict[str, Any]] = {
    "ddn-30": PUBLISHED_DDN | {"steps": 30, "margin": 0.3, "radius": 1.0},
    "ddn-0.05": PUBLISHED_DDN | {"margin": 0.05},
    "ddn": PUBLISHED_DDN,
    "ddn-1.0": PUBLISHED_DDN | {"margin": 1.0},
    **{effort: {"effort": effort} for effort in EFFORTS},
}
ROWS = [*BASELINES, *SOLVER_ROWS]


class Result(NamedTuple):
    cards: dict[str, Scorecard]
    passes: float
    seconds: float
    memory: float  # bytes, at the peak
    gpu_memory: float


def peak_memory() -> float:
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_row(name: str, split: Path, out: Path, options: dict[str, Any]) -> tuple[float, float, float]:
    if name in BASELINES:
        passes: float = run_baseline(name, split, out, options["models"], options["device"])
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            passes = solve(split, out, **options, quiet=True).passes
    return passes, peak_memory(), torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0


def copy_split(photos: Sequence[Photo], folder: Path) -> None:
    (folder / "images").mkdir()
    (folder / "labels.json").write_text(json.dumps({photo.idx: photo.label for photo in photos}))
    for photo in photos:
        shutil.copyfile(photo.path, folder / "images" / photo.path.name)


def bench(photos: Sequence[Photo], names: Sequence[str], options: dict[str, Any]) -> dict[str, Result]:
    """All rows run before the grader loads, since a child's peak memory starts from its parent's."""
    runs = {}
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        copy_split(photos, folder)
        for name in names:
            say(f"running {name}")
            started = time.monotonic()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                row_options = options | SOLVER_ROWS.get(name, {})
                passes, *memory = process.submit(run_row, name, folder, folder / f"{name}.zip", row_options).result()
            runs[name] = passes, time.monotonic() - started, *memory
        grader = Grader(options["models"], options["device"], **IMITATIONS)
        return {name: Result(grader.score(photos, folder / f"{name}.zip"), *run) for name, run in runs.items()}


def count_larger(card: Scorecard, other: Scorecard) -> int:
    pairs = zip(card.rows, other.rows, strict=True)
    return sum(ours.cost(kind) > theirs.cost(kind) for ours, theirs in pairs for kind in KINDS)


def format_results(results: dict[str, Result]) -> str:
    """Ratios are to the row `ddn` of the same run."""
    ddn, rows = results.get("ddn"), []
    for name, (cards, passes, seconds, memory, gpu_memory) in results.items():
        card = cards[PLAIN]
        ddn_norm = ddn.cards[PLAIN].mean_norm if ddn else 0
        rows.append(
            {
                "Method": name,
                "Successes": f"{sum(card.successes.values())}/{2 * len(card.rows)}",
                "TF32 rounded, truncated": ", ".join(str(sum(cards[i].successes.values())) for i in IMITATIONS),
                "m": f"{card.mean_norm:.3e}",
                "Score": f"{card.score:.2f}",
                "TF32 score": f"{min(cards[i].score for i in IMITATIONS):.2f}",
                "Passes a photo": f"{passes / len(card.rows):.0f}",
                "Seconds": f"{seconds:.1f}",
                "Peak GB": f"{memory / 1e9:.2f}" + (f" + {gpu_memory / 1e9:.2f} GPU" if gpu_memory else ""),
                "m / DDN": f"{card.mean_norm / ddn_norm:.3f}" if ddn_norm else "-",
                "Larger than DDN's": str(count_larger(card, ddn.cards[PLAIN])) if ddn else "-",
                "Times sooner": f"{ddn.seconds / seconds:.1f}" if ddn else "-",
                "Memory / DDN": f"{memory / ddn.memory:.2f}" if ddn else "-",
            }
        )
    return table(list(rows[0]), [list(row.values()) for row in rows])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("split", type=Path, help="a folder with images/ and labels.json")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    parser.add_argument("--limit", "--photos", type=int, metavar="N", help="only the first N photos (default: all)")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="for our efforts (default: the solver's)")
    add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.limit is not None and args.limit < 1:
        raise InputError("--limit must be 1 or more")
    options = {"models": args.models, "device": args.device, "time_limit": args.time_limit}
    Settings(**options)  # refuses a bad limit before the first row runs
    photos = read_whole_split(args.split)[: args.limit]
    print(format_results(bench(photos, list(dict.fromkeys(args.rows)), options)))
    return 0
