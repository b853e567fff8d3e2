"""`double-agent split`: a contest split from any folder of photos, labelled by the two models."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torchvision.transforms.functional as TF
from PIL import Image
from tqdm import tqdm

from double_agent.files import new_folder
from double_agent.inputs.classes import class_name
from double_agent.inputs.photos import as_people_see_it, visible_files
from double_agent.scoring import PLAIN, Grader
from double_agent.solution import InputError, add_model_options, exit_code, say


def make_split(photos: Path, out: Path, grader: Grader) -> int:
    """Gives the number of files that could not be read."""
    paths, sources, unread = visible_files(photos), {}, 0
    labels: dict[int, int] = {}
    with new_folder(out) as draft:
        (draft / "images").mkdir()
        for path in tqdm(paths, unit=" photos", leave=False, disable=None):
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
    print(f"wrote {out}, with {len(labels)} of {len(paths)} files")
    return unread


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description="Make a split from photos on which the two models agree.")
    parser.add_argument("photos", type=Path, help="a folder of photos, searched with its subfolders")
    parser.add_argument("out", type=Path, help="the new split's folder")
    add_model_options(parser)
    args = parser.parse_args(argv)
    return exit_code(lambda: 1 if make_split(args.photos, args.out, Grader(args.models, args.device)) else 0)
