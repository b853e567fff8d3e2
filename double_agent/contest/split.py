"""`double-agent split`: a contest split from any folder of photos, labelled by the two models."""

import argparse
import json
from functools import partial
from pathlib import Path

import torchvision.transforms.functional as TF

from double_agent.contest.grader import PLAIN, Grader
from double_agent.files import new_folder
from double_agent.inputs.classes import class_name
from double_agent.inputs.photos import find_photos
from double_agent.solution import InputError, Status, add_model_options, say, show


def make_split(photos: Path, out: Path, grader: Grader, status: Status) -> int:
    """Gives the number of photos that could not be read."""
    samples = find_photos(photos, out)
    labels: dict[int, int] = {}
    sources = {}
    unread = 0
    with new_folder(out) as draft:
        (draft / "images").mkdir()
        for sample in samples:
            status.update(partial("{} of {} photos".format, sample.idx, len(samples)))
            try:
                image = sample.image()
            except InputError as error:
                say(f"warning: {error}")
                unread += 1
                continue
            resnet, vit = grader.predict(TF.to_tensor(image))[PLAIN]
            if resnet != vit:
                say(f"left out {sample.path}: ResNet-18 says {class_name(resnet)}, ViT-Tiny says {class_name(vit)}")
                continue
            index = len(labels)
            image.save(draft / "images" / f"{index:04d}.png", compress_level=1)
            labels[index] = resnet
            sources[index] = sample.source
        if not labels:
            raise InputError(f"{photos} has no photo on which the two models agree")
        (draft / "labels.json").write_text(json.dumps(labels))
        (draft / "sources.json").write_text(json.dumps(sources, indent=1))
    status.clear()
    show(f"wrote {out}, with {len(labels)} of {len(samples)} photos")
    return unread


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="one photo, or a folder of them, searched with its subfolders")
    parser.add_argument("out", type=Path, help="the new split's folder")
    add_model_options(parser)
    parser.add_argument("--quiet", action="store_true", help="hide the progress")


def run(args: argparse.Namespace) -> int:
    return 1 if make_split(args.photos, args.out, Grader(args.models, args.device), Status(args.quiet)) else 0
