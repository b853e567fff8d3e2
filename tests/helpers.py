import csv
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import timm
import torch
from PIL import Image

from double_agent import solution
from double_agent.contest.grader import read_whole_split

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "data" / "sample"
CAT, CAT_LABEL = SAMPLE / "images" / "0000.png", 285


def cat():
    return Image.open(CAT).convert("RGB")


def disputed():
    """The cat, so blurred that the two models call it different things."""
    return cat().resize((24, 16)).resize((451, 300), Image.Resampling.BILINEAR)


def write_split(folder, images, labels):
    (folder / "images").mkdir(parents=True)
    for index, image in enumerate(images):
        image.save(folder / "images" / f"{index:04d}.png", compress_level=1)
    (folder / "labels.json").write_text(json.dumps(dict(enumerate(labels))))
    return folder


def cats(folder, count):
    """In grey, where both models are surer of the label."""
    return write_split(folder, [cat().convert("L").crop((i, 0, 451, 300)) for i in range(count)], [CAT_LABEL] * count)


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: torch.load(io.BytesIO(archive.read(name)), weights_only=True) for name in archive.namelist()}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in members.items():
            data = io.BytesIO()
            torch.save(value, data)
            archive.writestr(name, value if isinstance(value, bytes) else data.getvalue())
    return path


def norms_of(path):
    return {name: float(tensor.norm()) for name, tensor in read_zip(path).items()}


def rows_of(path):
    with path.open(newline="", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, **dialect):
    with path.open("w", newline="", errors="surrogateescape") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def same_tensors(first, second):
    first, second = read_zip(first), read_zip(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def successes(grader, split, path):
    """The counts by the evaluator, in fp32 and each imitation of TF32. There is one if they all agree."""
    return {sum(card.successes.values()) for card in grader.score(read_whole_split(split), path).values()}


def brief(plan, steps):
    heats = tuple(heat._replace(steps=min(heat.steps, steps)) for heat in plan.heats)
    return plan._replace(heats=heats, sinks=plan.sinks[:1], probe_steps=3, racers=min(plan.racers, 1))


# The real first round, and a short form of each other kind.
BRIEF_ROUNDS = {kind: (plans[0], brief(plans[1], 3), brief(plans[2], 2)) for kind, plans in solution.ROUNDS.items()}


def run_main(split, out, *options):
    return solution.main([str(split), str(out), "--quiet", "--time-limit", "inf", *map(str, options)])


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options
    )


def linear(weight, bias):
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": torch.as_tensor(bias)})
    return torch.nn.Sequential(torch.nn.Flatten(), layer)


def checkpoint(folder, name):
    """A timm model with three classes and seeded weights, as NAME=FILE."""
    torch.manual_seed(0)
    torch.save(timm.create_model(name, num_classes=3).state_dict(), folder / f"{name}.pth")
    return f"{name}={folder / name}.pth"
