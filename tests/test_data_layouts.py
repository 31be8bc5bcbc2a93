"""Folders of classes, parts and sides give their true classes, or a refusal."""

import os
import unicodedata

import numpy as np
import pytest
from PIL import Image

from amm_jax import InputError
from amm_jax.data import labels, sources
from amm_jax.data.decoding import Format


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def write(root, *folders):
    for i, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), i).save(root / folder / f"{i}.png")


def load(root, below=""):
    return sources.load(f"{root}{below}", Format(), root.parent / "cache")


def load_sides(root):
    return sources.load_sides(f"{root}/a", f"{root}/b", Format(), root.parent / "cache")


def as_written(data):
    """The labels, in the order of `write`."""
    return data.labels[np.argsort(data.images[:][:, 0, 0, 0])].tolist()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("seg_train/{}", "seg_test/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("Train/{}", "Test/{}"),
        ("TrainingSet/{}", "holdout/{}"),
        ("chest_train/{}", "xray_test/{}"),
        ("fold1/{}", "fold2/{}"),
        ("site_a/{}", "site_b/{}"),
        ("archive/pets/train/{}", "archive/pets/val/{}"),
        ("train/images/{}", "test/images/{}"),
        ("train/{}/images", "test/{}"),
        ("members/train/{}", "non_members/{}"),
        ("{}/train", "{}/test"),
        ("{}/batch1", "{}/batch2"),
        ("{}/2020", "{}/2021"),
        ("{}/images", "{}/images/more"),
        ("{0}/young_{0}", "{0}/old_{0}"),
        ("{}", "{}/cropped"),
    ],
)
def test_classes_are_found_at_their_level(root, first, second):
    write(root, *(form.format(name) for form in (first, second) for name in ("cat", "dog")))
    assert as_written(load(root)) == ["cat", "dog", "cat", "dog"]


def test_a_class_may_be_named_like_a_part(root):
    write(root, "car/images", "train/images", "test_tube")
    assert as_written(load(root)) == ["car", "train", "test_tube"]


def test_a_level_that_could_be_meant_two_ways_is_asked_for(root):
    write(root, "north/cat", "north/dog", "south/cat", "south/dog")
    with pytest.raises(InputError, match=r"north, south .* are classes, or parts.*\*/\{class\}"):
        load(root)
    assert as_written(load(root, "/*/{class}")) == ["cat", "dog", "cat", "dog"]
    assert as_written(load(root, "/{class}")) == ["north", "north", "south", "south"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("train", "test"), "no class folder"),
        (("seg_train", "seg_test"), "no class folder"),
        (("images",), "no class folder"),
        (("members/cat", "members/dog", "non_members"), "no class folder"),
        (("seg_train/cat", "seg_train/dog", "samples"), "Cannot tell"),
        (("members/cat", "non_members/cat", "train/cat"), "neither members/ nor"),
        (("train/cat", "train/dog", "test/kaggle"), "only folder of its part"),
        (("members/cat", "members/dog", "non_members/0", "non_members/1"), "no class in common"),
        (("members/A", "members/a", "members/B", "non_members/b"), "one or several"),
    ],
)
def test_doubtful_layouts_are_refused(root, folders, message):
    write(root, *folders)
    with pytest.raises(InputError, match=message):
        load(root)


def test_tiny_imagenet(root):
    write(root, "train/n01/images", "train/n02/images", "val/images", "val/images", "test/images")
    assert as_written(load(root)) == ["n01", "n02"]
    (root / "val/val_annotations.txt").write_text(
        "2.png\tn02\t0\t0\t3\t3\n3.png\tn01\t0\t0\t3\t3\n"
    )
    data = load(root)
    assert as_written(data) == ["n01", "n02", "n02", "n01"]
    assert data.ids[-1] == "val/images/3.png"
    assert "1 image(s) are in a part without labels" in data.notes[0]
    assert as_written(load(root / "val")) == ["n02", "n01"]


@pytest.mark.parametrize(
    ("first", "second"), [("members", "non_members"), ("train", "test"), ("a", "b")]
)
def test_a_class_keeps_the_spelling_that_the_model_saw(root, first, second):
    decomposed = unicodedata.normalize("NFD", "BÉBÉ")
    write(
        root, f"{first}/Sea lion", f"{first}/bébé", f"{second}/sea_lion", f"{second}/{decomposed}"
    )
    data = load_sides(root) if first == "a" else load(root)
    assert as_written(data) == ["Sea lion", "bébé"] * 2
    assert as_written(labels.resolve(data, ["Bébé", "sea lion"], 2)) == [1, 0, 1, 0]


def test_letters_of_both_cases_stay_apart(root):
    write(root, "a/A", "a/a", "b/a", "b/A")
    assert as_written(labels.resolve(load_sides(root))) == [0, 1, 1, 0]


@pytest.mark.parametrize("run", ["run", "cat/run", "."])
def test_a_run_inside_the_data_is_not_data(root, run):
    write(root, "cat", "dog", f"{run}/figures", f"{run}/cells/one/figures")
    (root / run / "amm-jax.json").write_text("{}")
    assert as_written(load(root)) == ["cat", "dog"]


def test_a_run_written_into_a_class_does_not_hide_it(root):
    write(root, "cat", "dog", "fox")
    (root / "fox/amm-jax.json").write_text("{}")
    with pytest.raises(InputError, match="both images and a run"):
        load(root)


def test_names_that_are_not_utf8_become_distinct_text(root):
    write(root, os.fsdecode(b"caf\xe8"), os.fsdecode(b"caf\xe9"), "caf%E9")
    (root / os.fsdecode(b"r\xe9sum\xe9.doc")).touch()
    data = load(root)
    assert as_written(data) == ["caf%E8", "caf%E9%", "caf%E9"]
    assert data.ids[0] == "caf%E8/0.png"
    assert data.notes[0].endswith("r%E9sum%E9.doc.")
    (root / os.fsdecode(b"caf\xe8/\xff.png")).touch()
    with pytest.raises(InputError, match=r"caf%E8/%FF\.png"):
        load(root)


@pytest.mark.parametrize(
    ("folders", "outputs"),
    [("0 1 2 3 4 5 6 8 9 10 11", 12), ("0 1 2", 12), ("1 2 3", 4), ("0 1 3", 3)],
)
def test_numbered_folders_with_two_readings_are_refused(root, folders, outputs):
    write(root, *folders.split())
    with pytest.raises(InputError, match=r"Set data\.classes"):
        labels.resolve(load(root), None, outputs)


@pytest.mark.parametrize(("folders", "outputs"), [("0 1 3", 4), ("00 02 11", 12)])
def test_numbered_folders_with_one_reading_keep_their_numbers(root, folders, outputs):
    write(root, *folders.split())
    assert as_written(labels.resolve(load(root), None, outputs)) == [*map(int, folders.split())]
