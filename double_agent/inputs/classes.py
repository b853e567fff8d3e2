"""Classes: their names, and the labels that a user's class folders stand for."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from timm.data import ImageNetInfo

from double_agent.solution import InputError

IMAGENET_CLASSES = 1000
LISTED_AT_MOST = 8  # classes in a message
imagenet = cache(ImageNetInfo)


def class_name(index: int) -> str:
    return f"{imagenet().index_to_description(index).split(',')[0]} ({index})"


def class_names(classes: int, folders: dict[str, int]) -> list[str]:
    """A model with 1,000 classes is ImageNet's. Any other's classes are named by their folders."""
    if classes == IMAGENET_CLASSES:
        return [class_name(index) for index in range(classes)]
    names = {index: name for name, index in folders.items()}
    return [f"{names.get(index, 'class')} ({index})" for index in range(classes)]


def plain_words(text: str) -> str:
    return " ".join(text.replace("_", " ").replace("-", " ").casefold().split())


def find_class(wanted: str, names: Sequence[str]) -> int:
    """By its number, by its name as we print it, or by any of ImageNet's other names for it."""
    classes_of = defaultdict(set)
    for index, name in enumerate(names):
        aliases = [name, name.rpartition(" (")[0]]
        if len(names) == IMAGENET_CLASSES:
            aliases += [*imagenet().index_to_description(index).split(","), imagenet().index_to_label_name(index)]
        for alias in aliases:
            classes_of[plain_words(alias)].add(index)
    words = plain_words(wanted)
    if words.isdecimal():
        if int(words) >= len(names):
            raise InputError(f"there is no class {wanted}: the numbers go from 0 to {len(names) - 1}")
        return int(words)
    if len(found := classes_of.get(words, set())) == 1:
        return min(found)
    near = [alias for alias in classes_of if words in alias.split()] + get_close_matches(words, classes_of, cutoff=0)
    listed = sorted(found) or list(dict.fromkeys(index for alias in near for index in sorted(classes_of[alias])))
    fault = "several classes are" if found else "no class is"
    choices = ", ".join(names[index] for index in listed[:LISTED_AT_MOST])
    raise InputError(f"{fault} named {wanted!r}; the nearest are {choices}. A class's number will do too")


def imagenet_labels(parent: Path, names: Sequence[str]) -> dict[str, int]:
    """By WordNet id or by number, never by order, so any subset is right. Empty if they are other folders."""
    if all(name.isdecimal() and int(name) < IMAGENET_CLASSES for name in names):
        return {name: int(name) for name in names}
    wordnet = {name: index for index, name in enumerate(imagenet().label_names())}
    unknown = [name for name in names if name not in wordnet]
    if len(unknown) == len(names):
        return {}
    if unknown:
        raise InputError(f"{parent / unknown[0]} lies among class folders, but is not named by an ImageNet WordNet id")
    return {name: wordnet[name] for name in names}


def own_labels(parent: Path, names: Sequence[str], classes: int) -> dict[str, int]:
    """For a checkpoint with classes of its own: the folders in sorted order."""
    names = sorted(names)
    if all(name.isdecimal() for name in names):
        if names != sorted(names, key=int):
            raise InputError(
                f"the class folders in {parent} sort one way as numbers and another as text; "
                "pad their names with zeros for the first order, or put a letter before each for the second"
            )
        if int(names[-1]) < classes:
            return {name: int(name) for name in names}
    if len(names) != classes:
        raise InputError(f"{parent} has {len(names)} class folders, but the model has {classes:,} classes")
    return {name: index for index, name in enumerate(names)}
