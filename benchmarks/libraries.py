"""`disagree` beside adv-lib's attacks, on timm's crops of the first photos of a split that each model gets right.

    pip install --no-deps adv-lib
    python benchmarks/libraries.py SPLIT --effort normal --steps 100

The peers are slow, so their norms are kept in peers.json, by model, attack and the photo's hash.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import torch
from torch import Tensor

from double_agent import disagree
from double_agent.files import write_text
from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import Sample, read_photos
from double_agent.solution import CPU, EFFORTS, Engine, sha256, show
from double_agent.table import table

MODELS = (
    "convnext_tiny.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "resnet50.a1_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
    "mobilenetv3_small_100.lamb_in1k",
)
PEERS = ("DDN", "FMN", "ALMA")
ALMA_ALPHA = {100: 0.5, 500: 0.8}  # by its steps
KEPT = Path(__file__).with_name("peers.json")
HASH_DIGITS = 16


def run_peer(name: str, steps: int, network: Network, images: Tensor, labels: Tensor) -> list[float]:
    """Each image's norm, which is infinite for a failure."""
    sys.modules.setdefault("visdom", Mock())  # adv-lib imports it for plots that we do not ask for
    from adv_lib.attacks import alma, ddn, fmn

    if name == "DDN":
        found = ddn(network, images, labels, steps=steps, levels=None)
    elif name == "FMN":
        found = fmn(network, images, labels, norm=2, steps=steps)
    else:
        options = {"init_lr_distance": 0.1, "\N{GREEK SMALL LETTER ALPHA}": ALMA_ALPHA[steps]}
        found = alma(network, images, labels, num_steps=steps, **options)
    norms = (found.detach() - images).flatten(1).norm(dim=1)
    return norms.masked_fill(network(found).argmax(1) == labels, math.inf).tolist()


def peer_norm(victim: Victim, network: Network, name: str, steps: int, samples: Sequence[Sample]) -> float:
    kept = json.loads(KEPT.read_text())
    norms = kept.setdefault(victim.spec, {}).setdefault(f"{name} {steps}", {})
    keys = {sample: sha256(sample.path)[:HASH_DIGITS] for sample in samples}
    if due := [sample for sample in samples if keys[sample] not in norms]:
        found = run_peer(name, steps, network, *batch_of(victim, due))
        norms |= {keys[sample]: round(norm, 5) for sample, norm in zip(due, found, strict=True)}
        write_text(KEPT, json.dumps(kept, indent=1) + "\n")
    return fmean(norms[key] for key in keys.values())


def batch_of(victim: Victim, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    return torch.stack([victim.crop(s.image()) for s in samples]), torch.tensor([s.label for s in samples])


def row_for(spec: str, args: argparse.Namespace) -> dict[str, str]:
    victim = Victim.parse(spec)
    network = Network(victim).on(Engine(CPU, quick=True))
    right = (s for s in read_photos(args.split).samples if network(batch_of(victim, [s])[0]).argmax() == s.label)
    samples = list(islice(right, args.photos))
    peers = {f"{n} {steps}": peer_norm(victim, network, n, steps, samples) for steps, n in product(args.steps, PEERS)}

    calls = []
    network.model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    started = time.monotonic()
    ours = float(disagree(network, None, *batch_of(victim, samples), effort=args.effort).norms.mean())
    return {
        "Model": spec,
        **{name: f"{norm:.3f}" for name, norm in peers.items()},
        "Ours": f"{ours:.3f}",
        "Ours / the best": f"{ours / min(peers.values()):.2f}",
        "Passes a photo": f"{sum(calls) / len(samples):.0f}",
        "Seconds": f"{time.monotonic() - started:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Set disagree beside adv-lib's attacks.")
    parser.add_argument("split", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--effort", choices=EFFORTS, default="normal")
    parser.add_argument("--steps", type=int, nargs="+", choices=ALMA_ALPHA, default=[100], help="the peers'")
    parser.add_argument("--photos", type=int, default=12)
    args = parser.parse_args()
    rows = [row_for(spec, args) for spec in args.models]
    show(table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
