"""`double-agent download`: the two models under the contest's names, and the official splits."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import torch
from safetensors.torch import load_file

from double_agent.files import new_folder, whole_file
from double_agent.solution import RESNET, VIT, InputError, download, exit_code, read_split

DATASET = "IOAI-official/ioai-2026-double-agent-dilemma"
SPLITS = {
    "train": "public/train",
    "public": "public/test_public",
    "lbA": "private/test_leaderboard_a",
    "lbB": "private/test_leaderboard_b",
}


def download_models(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for weights in (RESNET, VIT):
        source, target = download(weights), folder / weights.names[0]
        with whole_file(target) as draft:
            if target.suffix == ".pth":
                torch.save(load_file(source), draft)
            else:
                shutil.copyfile(source, draft)
        print(f"wrote {target}")


def download_split(name: str, folder: Path) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        print(f"{folder} is there already, and is left as it is")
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
    print(f"wrote {folder}, with {len(photos)} photos")


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description="Fetch the contest's two models from the Hugging Face hub.")
    parser.add_argument("folder", nargs="?", type=Path, default="models", metavar="DIR", help="default: models")
    parser.add_argument("--data", choices=SPLITS, help="also fetch this official split, into data/NAME")
    args = parser.parse_args(argv)

    def run() -> int:
        download_models(args.folder)
        if args.data:
            download_split(args.data, Path("data", args.data))
        return 0

    return exit_code(run)
