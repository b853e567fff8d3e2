"""A checkpoint as training scripts save it: the weights wherever they lie, and the settings that it records."""

import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

COMPILED = "_orig_mod."  # torch.compile puts it before a module's keys, at any depth
AVERAGED = re.compile(r"(?<![a-z])ema(?![a-z])")  # as timm does, we prefer the moving average of the weights
SETTINGS = re.compile(r"^[^.]*$|args|param|conf|cfg|opt|norm|data|transform|preprocess", re.IGNORECASE)  # no metrics
SIZES = ("input_size", "img_size", "image_size")
PREPROCESSING = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
NAMED_AT_MOST = 3  # keys of one kind in a message


class Unread:
    """Stands in for any class that a checkpoint names, so that none of its code runs. It keeps plain attributes."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Whatever lies in nested dictionaries, each under its whole path, such as `state_dict.model.fc.weight`."""
    inside = vars(value) if isinstance(value, Unread) and vars(value) else value
    if isinstance(inside, Mapping):
        for name, part in inside.items():
            yield from flattened(part, f"{key}{name}.")
    else:
        yield key.replace(COMPILED, "").removesuffix("."), value


def read_entries(path: str) -> dict[str, Any]:
    if path.endswith(".safetensors"):
        return dict(flattened(load_file(path)))
    classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(type("Unread", (Unread,), {}), name) for name in classes]):
        try:
            return dict(flattened(torch.load(path, "cpu", weights_only=True)))
        except pickle.UnpicklingError as error:
            if classes:
                raise ValueError(f"it needs {some_of(classes)}, which is unsafe; save its state_dict alone") from error
            raise


def below(entries: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    tensors = ((key, value) for key, value in entries.items() if isinstance(value, Tensor))
    return {key.removeprefix(prefix): value for key, value in tensors if key.startswith(prefix)}


def same_weights(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return all(first[key].equal(second[key]) for key in first.keys() & second.keys())


def some_of(keys: Iterable[str]) -> str:
    keys = sorted(keys)
    return ", ".join(keys[:NAMED_AT_MOST]) + f" and {len(keys) - NAMED_AT_MOST} more" * (len(keys) > NAMED_AT_MOST)


class Checkpoint:
    def __init__(self, path: str, model: nn.Module) -> None:
        """The model, which needs no real weights, says which keys to look for."""
        self.entries = read_entries(path)
        self.prefix = self.find_prefix(model.state_dict().keys())
        self.weights = below(self.entries, self.prefix)

    def find_prefix(self, wanted: Iterable[str]) -> str:
        """The one under which the most of the model's keys lie."""
        names = set(wanted)
        counts: Counter[str] = Counter()
        for key in below(self.entries, ""):
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
            counts.update(key[:start] for start in starts if key[start:] in names)
        if not counts:
            held = some_of(below(self.entries, "")) or "no tensors"
            raise ValueError(f"it holds {held}, where the model's state_dict() has {some_of(names)}")
        fullest = [prefix for prefix, count in counts.items() if count == max(counts.values())]
        first, *others = [prefix for prefix in fullest if AVERAGED.search(prefix)] or fullest
        if not all(same_weights(below(self.entries, first), below(self.entries, other)) for other in others):
            raise ValueError(f"it holds several models, under {some_of([first, *others])}; save the one that you mean")
        return first

    def recorded(self, *names: str) -> Any:
        """The value of a setting with one of these names, outside the weights, or None."""
        values = {}
        for key, value in self.entries.items():
            is_weight = isinstance(value, Tensor) and key.startswith(self.prefix)
            if key.rpartition(".")[2] in names and SETTINGS.search(key) and not is_weight:
                if isinstance(value, Unread):
                    raise ValueError(f"its {key} is no plain number or list, so it cannot be read safely")
                values[key] = value.flatten().tolist() if isinstance(value, Tensor) else value
        given = {key: value for key, value in values.items() if value not in (None, "")}
        if len({str(value).strip("()[]") for value in given.values()}) > 1:
            raise ValueError(f"its {some_of(given)} differ; keep the one that the model was trained with")
        return next(iter(given.values()), None)

    def preprocessing(self) -> dict[str, Any]:
        """Under the names of timm's training script."""
        settings = {name: self.recorded(name) for name in PREPROCESSING}
        for name in ("mean", "std"):
            if isinstance(settings[name], float):
                settings[name] = [settings[name]]
        if size := next(filter(None, map(self.recorded, SIZES)), None):
            height, width = (size, size) if isinstance(size, int) else size[-2:]
            settings["input_size"] = (3, height, width)
        return settings

    def model_options(self) -> dict[str, Any]:
        """What timm's training script was told of the model. These can change the logits, and not one key."""
        options = {key.rpartition(".")[2]: value for key, value in self.entries.items() if ".model_kwargs." in key}
        return options | ({"global_pool": pool} if (pool := self.recorded("gp")) else {})

    def load_into(self, model: nn.Module) -> None:
        wanted = model.state_dict()
        computed = dict(model.named_buffers()).keys() - wanted.keys()  # older releases of timm saved these too
        weights = {key: value for key, value in self.weights.items() if key not in computed}
        differences = {
            "lacks": [key for key in wanted.keys() - weights.keys() if not key.endswith("num_batches_tracked")],
            "has no place in the model for": weights.keys() - wanted.keys(),
            "has another shape for": [
                key for key in wanted.keys() & weights if wanted[key].shape != weights[key].shape
            ],
        }
        if any(differences.values()):
            raise ValueError("; ".join(f"it {how} {some_of(keys)}" for how, keys in differences.items() if keys))
        model.load_state_dict(weights, strict=False)
