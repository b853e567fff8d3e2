"""ImageNet's 1,000 classes, from timm's list."""

from functools import cache

from timm.data import ImageNetInfo

imagenet = cache(ImageNetInfo)


def class_name(index: int) -> str:
    return f"{imagenet().index_to_description(index).split(',')[0]} ({index})"


def wordnet_labels() -> dict[str, int]:
    return {name: index for index, name in enumerate(imagenet().label_names())}
