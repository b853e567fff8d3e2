"""`disagree` beside adv-lib's attacks, on timm's crops of the first photos of a split that each model gets right.

    python benchmarks/libraries.py SPLIT --effort normal --steps 100

The peers are slow, so their norms are kept in peers.json, by model, attack and the photo's hash.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, product
from pathlib import Path
from statistics import fmean

import torch
from peers import ALMA_ALPHA, PEERS, run_peer
from torch import Tensor

from double_agent import disagree
from double_agent.files import write_text
from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import Sample, read_photos
from double_agent.solution import EFFORTS, Engine, pick_device, sha256, show
from double_agent.table import table

MODELS = (
    "convnext_tiny.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "resnet50.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
    "mobilenetv3_small_100.lamb_in1k",
)
KEPT = Path(__file__).with_name("peers.json")
HASH_DIGITS = 16
TIMED_STEPS = 10  # of DDN, whose steps all take the same time


class Bench:
    """One model and its photos. A kept model must get them right too."""

    def __init__(self, spec: str, args: argparse.Namespace) -> None:
        self.victim = Victim.parse(spec)
        self.device = pick_device(args.device)
        engine = Engine(self.device, quick=True)
        self.network = Network(self.victim).on(engine)
        self.kept = Network(Victim.parse(args.keep)).on(engine) if args.keep else None
        self.samples = list(islice(filter(self.is_right, read_photos(args.split).samples), args.photos))
        self.targeted = args.targeted

    def is_right(self, sample: Sample) -> bool:
        crop = self.crops([sample])
        return all(model(crop).argmax() == sample.label for model in (self.network, self.kept) if model)

    def crops(self, samples: Sequence[Sample]) -> Tensor:
        return torch.stack([self.victim.crop(sample.image()) for sample in samples]).to(self.device)

    def classes(self, samples: Sequence[Sample], targeted: bool) -> Tensor:
        """The labels, or else a wrong class for each photo, seeded by its hash."""
        count = self.victim.classes
        shifts = [targeted * (1 + int(sha256(sample.path), 16) % (count - 1)) for sample in samples]
        classes = [(sample.label + shift) % count for sample, shift in zip(samples, shifts, strict=True)]
        return torch.tensor(classes, device=self.device)

    def peer(self, name: str, steps: int, samples: Sequence[Sample]) -> Tensor:
        classes = self.classes(samples, self.targeted)
        return run_peer(name, steps, self.network, self.crops(samples), classes, self.targeted)

    def peer_norm(self, name: str, steps: int) -> float:
        attack = f"{name} {steps}" + " targeted" * self.targeted
        keys = {sample: sha256(sample.path)[:HASH_DIGITS] for sample in self.samples}
        norms = json.loads(KEPT.read_text()).get(self.victim.spec, {}).get(attack, {})
        if due := [sample for sample in self.samples if keys[sample] not in norms]:
            found = self.peer(name, steps, due).tolist()
            norms |= {keys[sample]: round(norm, 5) for sample, norm in zip(due, found, strict=True)}
            kept = json.loads(KEPT.read_text())
            kept.setdefault(self.victim.spec, {})[attack] = norms
            write_text(KEPT, json.dumps(kept, indent=1) + "\n")
        return fmean(norms[key] for key in keys.values())

    def ours(self, effort: str) -> Tensor:
        labels = self.classes(self.samples, targeted=False)
        target = self.classes(self.samples, targeted=True) if self.targeted else None
        return disagree(self.network, self.kept, self.crops(self.samples), labels, target=target, effort=effort).norms


def count_passes(network: Network) -> Counter[str]:
    """From now on, the images that go forwards through the model, and those that go backwards."""
    passes: Counter[str] = Counter()

    def count(_: object, __: object, logits: Tensor) -> None:
        passes.update(forward=len(logits))
        if logits.requires_grad:
            logits.register_hook(lambda slope: passes.update(backward=len(slope)))

    network.model.register_forward_hook(count)
    return passes


def timed(attack: Callable[[], Tensor]) -> tuple[float, float]:
    """The mean norm, and the seconds."""
    started = time.monotonic()
    return float(attack().mean()), time.monotonic() - started


def row_for(spec: str, args: argparse.Namespace) -> dict[str, str]:
    bench = Bench(spec, args)
    peers = {f"{name} {steps}": bench.peer_norm(name, steps) for steps, name in product(args.steps, args.peers)}
    bench.peer("DDN", 1, bench.samples)  # builds the kernels
    _, ddn_seconds = timed(lambda: bench.peer("DDN", TIMED_STEPS, bench.samples))
    passes = count_passes(bench.network)
    ours, seconds = timed(lambda: bench.ours(args.effort))
    return {
        "Model": spec,
        **{name: f"{norm:.3f}" for name, norm in peers.items()},
        "Ours": f"{ours:.3f}",
        "Ours / the best": f"{ours / min(peers.values()):.3f}",
        "Passes a photo": ", ".join(f"{number / len(bench.samples):.0f} {way}" for way, number in passes.items()),
        "Seconds": f"{seconds:.0f}",
        "Time / DDN 100's": f"{seconds / (ddn_seconds * 100 / TIMED_STEPS):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Set disagree beside adv-lib's attacks.")
    parser.add_argument("split", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--keep", help="a model that we must keep right, on the same crops. The peers need not")
    parser.add_argument("--targeted", action="store_true", help="with a random target for each photo")
    parser.add_argument("--effort", choices=EFFORTS, default="normal")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--steps", type=int, nargs="+", choices=ALMA_ALPHA, default=[100], help="the peers'")
    parser.add_argument("--photos", type=int, default=12)
    parser.add_argument("--device")
    args = parser.parse_args()
    rows = [row_for(spec, args) for spec in args.models]
    show(table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
