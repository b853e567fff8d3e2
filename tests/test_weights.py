"""Finding, checking and fetching weights and splits. The hub is a local stand-in."""

import os
import re
import shutil

import huggingface_hub
import pytest
import torch
import torchvision
from helpers import SAMPLE
from safetensors.torch import save_file

from double_agent import solution
from double_agent.cli import main
from double_agent.solution import RESNET, VIT, InputError, load_models

CPU = torch.device("cpu")


def unreachable(*_, **__):
    raise ConnectionError("no network")


@pytest.fixture(autouse=True)
def offline(weights, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODELS_DIR")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)


@pytest.fixture
def empty_cache(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)


@pytest.fixture
def folder(weights, tmp_path, empty_cache):
    return shutil.copytree(weights, tmp_path / "models")


def test_the_published_scripts_names_in_the_default_folder(folder, models):
    save_file(torch.load(folder / "resnet18.pth"), folder / "resnet18.safetensors")
    (folder / "resnet18.pth").unlink()
    (folder / VIT.names[0]).rename(folder / "model.safetensors")
    assert torch.equal(load_models(None, CPU)[0].fc.weight, models[0].fc.weight)


def test_torchvisions_own_kind_of_file(folder, models):
    state = {key: value for key, value in torch.load(folder / "resnet18.pth").items() if "num_batches" not in key}
    state["fc.weight"] = torch.nn.Parameter(state["fc.weight"] * (1 + 1e-7))
    torch.save(state, folder / "resnet18.pth")
    inputs = torch.rand(1, 3, 64, 64)
    assert torch.allclose(load_models(folder, CPU)[0](inputs), models[0](inputs), atol=1e-4)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("command", ["solve --models .", "tokens --out out --model resnet18=resnet18.pth"])
def test_torchs_old_format_is_named_and_never_unpickled(command, capsys):
    torch.save({"fc.weight": Payload()}, "resnet18.pth", _use_new_zipfile_serialization=False)
    assert main([*command.split(), str(SAMPLE)]) == 2 and not os.path.exists("ran")
    assert re.search("resnet18.pth.*not in the zipfile format.*re-save it", capsys.readouterr().err)


def reorder_classes(path):
    state = torch.load(path)
    torch.save(state | {"fc.weight": state["fc.weight"].roll(1, 0)}, path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:100_000]),
        lambda path: shutil.copy(path.with_name(VIT.names[0]), path),
        lambda path: torch.save(torchvision.models.resnet18().state_dict(), path),
        reorder_classes,
    ],
    ids=["truncated", "swapped", "another checkpoint", "other classes"],
)
def test_wrong_weights_are_refused(folder, spoil):
    spoil(folder / "resnet18.pth")
    with pytest.raises(InputError, match=r"resnet18\.pth.*download_models\.py"):
        load_models(folder, CPU)


def test_the_hubs_cache_serves_without_the_network(tmp_path, models):
    assert torch.equal(load_models(None, CPU)[1].head.weight, models[1].head.weight)
    assert not list(tmp_path.iterdir())


def test_no_weights_and_no_network(empty_cache, capsys):
    assert solution.main([str(SAMPLE)]) == 2
    errors = capsys.readouterr().err
    assert f"downloading {RESNET.repo}" in errors and "no network" in errors and "download_models.py" in errors
    assert "MODELS_DIR" in errors and "--models" not in errors  # a notebook takes no options


def test_a_broken_download_takes_no_name(tmp_path, empty_cache, monkeypatch, capsys):
    (tmp_path / "blob").write_bytes(b"half a file")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: tmp_path / "blob")
    assert main(["download"]) == 2
    assert "wrong hash" in capsys.readouterr().err and not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("whole", [True, False])
def test_an_official_split_from_a_stand_in(tmp_path, monkeypatch, whole):
    def snapshot(repo, repo_type, allow_patterns):
        assert (repo, repo_type) == ("IOAI-official/ioai-2026-double-agent-dilemma", "dataset")
        assert allow_patterns == "private/test_leaderboard_b/*"
        ignore = None if whole else shutil.ignore_patterns("0001.png")
        shutil.copytree(SAMPLE, tmp_path / "hub" / "private" / "test_leaderboard_b", ignore=ignore)
        return tmp_path / "hub"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    assert main(["download", "--data", "lbB"]) == (0 if whole else 1)
    assert len(list(tmp_path.glob("data/lbB/images/*"))) == (2 if whole else 0)
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == [RESNET.names[0], VIT.names[0]]


def test_a_download_spares_the_users_own_checkpoint(folder, capsys):
    assert main(["download"]) == 0 and capsys.readouterr().out.count("is there already") == 2
    reorder_classes(folder / "resnet18.pth")
    own = (folder / "resnet18.pth").read_bytes()
    assert main(["download"]) == 2 and (folder / "resnet18.pth").read_bytes() == own
