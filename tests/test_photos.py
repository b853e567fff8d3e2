"""The one reader of a user's photos, and the one loader of their models."""

import shutil
import struct

import pytest
import timm
import torch
import torchvision.transforms.functional as TF
from helpers import CAT, SAMPLE, cat, checkpoint
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from double_agent.inputs.models import RESNET_18, Network, Victim, shared_classes
from double_agent.inputs.photos import UNLABELLED, as_people_see_it, read_photos
from double_agent.solution import InputError


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        shutil.copy(CAT, root / name / "photo.JPEG")
        (root / name / "._photo.JPEG").touch()
    return root


def labels(root, classes=1000):
    return {sample.source.split("/")[0]: sample.label for sample in read_photos(root, classes).samples}


def pixels(path):
    (sample,) = read_photos(path).samples
    return TF.pil_to_tensor(sample.image()).int()


def test_class_folders_go_by_wordnet_id_or_by_number_and_never_by_order(tmp_path):
    assert labels(folders(tmp_path / "ids", "n02124075", "n01440764")) == {"n01440764": 0, "n02124075": 285}
    assert labels(folders(tmp_path / "v2", "10", "2", "285")) == {"10": 10, "2": 2, "285": 285}
    with pytest.raises(InputError, match="fish"):
        read_photos(folders(tmp_path / "ids", "fish"))


def test_a_checkpoints_own_classes_go_in_sorted_order_and_an_empty_folder_counts(tmp_path):
    (folders(tmp_path, "owl", "cat") / "dog").mkdir()
    assert labels(tmp_path, 3) == {"cat": 0, "owl": 2}
    assert read_photos(tmp_path, 3).names == ["cat (0)", "dog (1)", "owl (2)"]
    with pytest.raises(InputError, match="3"):
        read_photos(tmp_path, 5)


def test_albums_are_no_classes(tmp_path):
    assert set(labels(folders(tmp_path, "holiday", "2026")).values()) == {UNLABELLED}


def test_linked_folders_are_followed_but_not_in_a_circle(tmp_path):
    folders(tmp_path, "elsewhere", "photos/0")
    (tmp_path / "photos" / "285").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "photos")
    assert [sample.source for sample in read_photos(tmp_path / "photos").samples] == ["0/photo.JPEG", "285/photo.JPEG"]


def test_a_photo_is_upright_except_in_a_split(tmp_path, split):
    exif = Image.Exif()
    exif[0x0112] = 6
    cat().rotate(90, expand=True).save(split / "images" / "0000.png", exif=exif)
    assert torch.equal(pixels(split / "images" / "0000.png"), pixels(CAT))
    assert read_photos(split).samples[0].image().size == (300, 451)


def exif_of(*entries):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


SIDEWAYS = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (exif_of(SIDEWAYS, struct.pack("<HHI4s", 0x011A, 2, 3, b"72")), (20, 30)),
        (exif_of(SIDEWAYS, struct.pack("<HHIi", 0x0128, 9, 1, -2)), (20, 30)),
        (b"Exif\0\0damaged tags", (30, 20)),
    ],
    ids=["a number as text", "a negative unit", "damaged"],
)
def test_a_faulty_tag_does_not_cost_the_photo(tmp_path, suffix, exif, size):
    cat().resize((30, 20)).save(tmp_path / f"phone.{suffix}", exif=exif)
    assert read_photos(tmp_path).samples[0].image().size == size


@given(st.integers(0, 65535))
def test_16_bit_grey_is_scaled_to_the_nearest_level(value):
    assert as_people_see_it(Image.new("I;16", (2, 2), value)).getpixel((0, 0)) == (round(value / 257),) * 3


def test_transparent_parts_are_white():
    assert as_people_see_it(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_colour_profile_is_applied(tmp_path, damaged):
    """The profile is sRGB with its red and blue primaries exchanged."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    table_end = 132 + 12 * struct.unpack(">I", srgb[128:132])[0]
    table = srgb[:table_end].replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    cat().save(tmp_path / "cat.png", icc_profile=b"junk" if damaged else table + srgb[table_end:])
    expected = pixels(CAT) if damaged else pixels(CAT).flip(0)
    assert (pixels(tmp_path / "cat.png") - expected).abs().max() <= 1


def test_a_checkpoint_brings_its_own_number_of_classes(tmp_path):
    victim = Victim.parse(checkpoint(tmp_path, "test_resnet"))
    assert victim.classes == 3 and Network(victim)(victim.crop(cat())[None]).shape == (1, 3)
    with pytest.raises(InputError, match="same classes"):
        shared_classes([victim, Victim.parse("resnet18")])
    with pytest.raises(InputError, match="do not suit"):
        read_photos(SAMPLE, victim.classes)


@pytest.mark.parametrize("name", ["resnet50.a1_in1k", "vit_base_patch16_384", "convnext_tiny.in12k_ft_in1k_384"])
def test_the_crop_is_timms_own(name):
    victim = Victim.parse(name)
    ours = TF.normalize(victim.crop(cat()), victim.config["mean"], victim.config["std"])
    assert torch.equal(ours, timm.data.create_transform(**victim.config)(cat()))


def test_any_name_that_timm_takes(tmp_path, weights):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet", num_classes=3), tmp_path, safe_serialization=True)
    assert Network(Victim.parse(f"local-dir:{tmp_path}"))(torch.rand(1, 3, 64, 64)).shape == (1, 3)
    assert Network(Victim.parse(f"hf-hub:timm/{RESNET_18}")).digest == Network(Victim.parse(RESNET_18)).digest
    assert Victim.parse("ssl_resnet18").name == "resnet18.fb_ssl_yfcc100m_ft_in1k"


def test_an_image_tower_is_no_classifier_but_its_fine_tuned_forms_are():
    for name in timm.list_pretrained(["*clip*", "vit_pe_core*"]):
        if "_ft_in" in name:
            assert Victim.parse(name).classes >= 1000
        else:
            with pytest.raises(InputError, match="no classifier"):
                Victim.parse(name)
