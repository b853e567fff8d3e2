"""`double-agent robustness` beside adv-lib's DDN at 100 steps, in a plain loop over the same crops.

    python benchmarks/robustness.py SPLIT --model resnet18.tv_in1k

Each runs in a process of its own, from launch to exit.
"""

import argparse
import csv
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import timm
import torch
from peers import run_peer
from torchvision.transforms import Compose

from double_agent.inputs.photos import read_photos
from double_agent.solution import pick_device, show
from double_agent.table import table

BATCH = 16
STEPS = 100


def plain_loop(split: Path, name: str) -> list[float]:
    device = pick_device(None)
    network = timm.create_model(name, pretrained=True).eval().requires_grad_(False).to(device)
    *crop, normalise = timm.data.create_transform(**timm.data.resolve_model_data_config(network)).transforms
    model = torch.nn.Sequential(normalise, network)
    norms = []
    for samples in batched(read_photos(split).samples, BATCH, strict=False):
        images = torch.stack([Compose(crop)(sample.image()) for sample in samples]).to(device)
        labels = torch.tensor([sample.label for sample in samples], device=device)
        right = model(images).argmax(1) == labels
        norms += run_peer("DDN", STEPS, model, images[right], labels[right]).tolist()
    return norms


def ddn(split: Path, name: str) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(plain_loop, split, name).result()


def ours(split: Path, name: str) -> list[float]:
    with TemporaryDirectory() as out:
        command = ["robustness", str(split), "--out", out, "--model", name, "--quiet"]
        subprocess.run([sys.executable, "-m", "double_agent", *command], check=True)
        with Path(out, "norms.csv").open(newline="") as file:
            return [float(row["norm"]) for row in csv.DictReader(file) if row["clean_correct"] == "1"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time double-agent robustness beside adv-lib's DDN.")
    parser.add_argument("split", type=Path)
    parser.add_argument("--model", required=True)
    args = parser.parse_args()
    rows = []
    for attack in (ddn, ours):
        started = time.monotonic()
        norms = attack(args.split, args.model)
        rows.append([attack.__name__, str(len(norms)), f"{fmean(norms):.4f}", f"{time.monotonic() - started:.1f}"])
    show(table(["Attack", "Photos right", "Mean norm", "Seconds"], rows))


if __name__ == "__main__":
    main()
