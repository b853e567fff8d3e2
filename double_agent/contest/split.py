"""`double-agent split`: a contest split from any folder of photos, labelled by the two models."""

import argparse
import json
from pathlib import Path

import torchvision.transforms.functional as TF
from PIL import Image

from double_agent.files import new_folder
from double_agent.inputs.classes import class_name
from double_agent.inputs.photos import as_people_see_it, visible_files
from double_agent.scoring import PLAIN, Grader
from double_agent.solution import InputError, Status, add_model_options, say, show


def make_split(photos: Path, out: Path, grader: Grader) -> int:
    """Gives the number of files that could not be read."""
    paths, sources, unread = visible_files(photos), {}, 0
    labels: dict[int, int] = {}
    status = Status(quiet=False)
    with new_folder(out) as draft:
        (draft / "images").mkdir()
        for number, path in enumerate(paths):
            status.update(f"{number} of {len(paths)} files")
            if path.suffix.lower() not in {*Image.registered_extensions(), ".heic", ".heif"}:
                say(f"left out {path}: not a photo")
                continue
            try:
                image = as_people_see_it(path)
            except InputError as error:
                say(f"warning: {error}")
                unread += 1
                continue
            resnet, vit = grader.predict(TF.to_tensor(image))[PLAIN]
            if resnet != vit:
                say(f"left out {path}: ResNet-18 says {class_name(resnet)}, ViT-Tiny says {class_name(vit)}")
                continue
            index = len(labels)
            image.save(draft / "images" / f"{index:04d}.png", compress_level=1)
            labels[index], sources[index] = resnet, path.relative_to(photos).as_posix()
        if not labels:
            raise InputError(f"{photos} has no photo on which the two models agree")
        (draft / "labels.json").write_text(json.dumps(labels))
        (draft / "sources.json").write_text(json.dumps(sources, indent=1))
    status.update("")
    show(f"wrote {out}, with {len(labels)} of {len(paths)} files")
    return unread


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="a folder of photos, searched with its subfolders")
    parser.add_argument("out", type=Path, help="the new split's folder")
    add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    return 1 if make_split(args.photos, args.out, Grader(args.models, args.device)) else 0
