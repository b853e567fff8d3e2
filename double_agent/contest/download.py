"""`double-agent download`: the two models under the contest's names, and the official splits."""

import argparse
import shutil
from pathlib import Path

import huggingface_hub
import torch
from safetensors.torch import load_file

from double_agent.files import new_folder
from double_agent.solution import (
    RESNET,
    VIT,
    InputError,
    Weights,
    download,
    load_weights,
    read_split,
    say,
    show,
    whole_file,
)

DATASET = "IOAI-official/ioai-2026-double-agent-dilemma"
SPLITS = {
    "train": "public/train",
    "public": "public/test_public",
    "lbA": "private/test_leaderboard_a",
    "lbB": "private/test_leaderboard_b",
}


def is_there(weights: Weights, path: Path) -> bool:
    """Any other file of that name may be the user's own checkpoint."""
    if not path.exists():
        return False
    try:
        load_weights(weights, path)
    except InputError as error:
        raise InputError(f"{path} is not the contest's model, so it is left as it is; move it away") from error
    return True


def download_models(folder: Path) -> None:
    targets = {weights: folder / weights.names[0] for weights in (RESNET, VIT)}
    sources = {weights: download(weights) for weights, target in targets.items() if not is_there(weights, target)}
    folder.mkdir(parents=True, exist_ok=True)
    for weights, source in sources.items():
        with whole_file(targets[weights]) as draft:
            if targets[weights].suffix == ".pth":
                torch.save(load_file(source), draft)
            else:
                shutil.copyfile(source, draft)
    for weights, target in targets.items():
        show(f"wrote {target}" if weights in sources else f"{target} is there already")


def download_split(name: str, folder: Path) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        show(f"{folder} is there already, and is left as it is")
        return
    try:
        snapshot = huggingface_hub.snapshot_download(DATASET, repo_type="dataset", allow_patterns=f"{SPLITS[name]}/*")
    except Exception as error:  # the hub's HTTP client has errors of its own
        raise InputError(f"cannot download {SPLITS[name]} from the data set {DATASET}: {error}") from error
    source = Path(snapshot, SPLITS[name])
    photos, faults = read_split(source)  # offline, the hub hands back whatever part it has
    if faults:
        raise InputError(f"the download of {SPLITS[name]} is incomplete: {faults[0]}")
    with new_folder(folder) as draft:
        shutil.copytree(source, draft, copy_function=shutil.copyfile, dirs_exist_ok=True)
    show(f"wrote {folder}, with {len(photos)} photos")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default="models", metavar="DIR", help="default: models")
    parser.add_argument("--data", choices=SPLITS, help="also fetch this official split, into data/NAME")


def run(args: argparse.Namespace) -> int:
    download_models(args.folder)
    try:
        if args.data:
            download_split(args.data, Path("data", args.data))
    except (InputError, OSError) as error:
        say(f"warning: the models are in place, but not the split: {error}")
        return 1
    return 0
