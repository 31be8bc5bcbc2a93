import importlib.util
import os
import subprocess
import sys

import numpy as np
import prepare_tfds
import pytest

WITHOUT_TENSORFLOW = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "tensorflow" else find(name, *rest)
from pathlib import Path
import numpy as np
from amm_jax.data import labels, sources, decoding
root = Path(sys.argv[1])
for name in sys.argv[2:]:
    data = labels.resolve(sources.load(f"tfds:{name}", decoding.Format(), root / "cache"))
    named = {key: getattr(data, key)[:] for key in ('images', 'labels', 'ids', 'classes')}
    np.savez(root / name, **named)
"""


def python(root, *arguments):
    environment = os.environ | {"TFDS_DATA_DIR": str(root / "tfds")}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the tfds extra")
def test_the_paper_s_sets_are_prepared_once_and_then_read_without_tensorflow(tmp_path):
    sets = {"cifar10": 10, "cifar100": 100, "svhn_cropped": 10}
    for arguments in (
        (prepare_tfds.__file__, tmp_path),
        ("-c", WITHOUT_TENSORFLOW, tmp_path, *sets),
    ):
        done = python(tmp_path, *arguments)
        assert done.returncode == 0, done.stderr
    for name, classes in sets.items():
        data = np.load(tmp_path / f"{name}.npz")
        order = [
            int((image == prepare_tfds.PIXELS).all((1, 2, 3)).nonzero()[0][0])
            for image in data["images"]
        ]
        assert sorted(order) == list(range(7)) and len(data["classes"]) == classes
        np.testing.assert_array_equal(data["labels"], prepare_tfds.LABELS[order])
        if name != "svhn_cropped":  # TFDS shuffles, and the ids must follow their images
            assert data["ids"][order.index(4)] == "train_00004"


@pytest.mark.parametrize(
    ("name", "message"), [("cifar10", "`tfds` extra"), ("no_such_set", "has no set")]
)
def test_an_unprepared_set_says_what_it_needs(tmp_path, name, message):
    assert (
        message
        in python(tmp_path, "-c", WITHOUT_TENSORFLOW, tmp_path, name).stderr.splitlines()[-1]
    )
