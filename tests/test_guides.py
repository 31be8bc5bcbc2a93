"""Runs the code of the guides as it stands in docs/."""

import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torchvision_like
from conftest import auc_of
from PIL import Image
from typer.testing import CliRunner

import amm_jax
from amm_jax.cli import app

DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """A block that opens with a file's name is saved, and any other is run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(page, docs=DOCS):
        names = {"__name__": __name__}
        for language, code in re.findall(
            r"```(\w+)\n(.*?)```", (docs / page).read_text(), re.DOTALL
        ):
            if named := re.match(r"# ([\w-]+\.\w+)\n", code):
                Path(named[1]).write_text(code)
            elif language == "sh":
                assert (
                    CliRunner().invoke(app, shlex.split(code)[1:], catch_exceptions=False).exit_code
                    == 0
                )
            else:
                exec(code, names)
        return json.loads(Path("run/results.json").read_text()), names

    return run


MY_PROJECT = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(36, 2))
"""


def write_sides(rng):
    for i in range(24):
        folder = Path(("members", "non_members")[i % 2], ("cat", "dog")[i // 2 % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{i}.png")


def test_audit_your_own_model(follow, rng):
    torch = pytest.importorskip("torch")
    Path("my_project.py").write_text(MY_PROJECT)
    torch.manual_seed(0)
    torch.save(importlib.import_module("my_project").Net().state_dict(), "model.pt")
    write_sides(rng)

    results, names = follow("own-model.md")
    assert auc_of(results, "loss", "mfa") < auc_of(results, "loss")
    assert auc_of(names["boxed"], "loss") == auc_of(results, "loss")
    assert len(list(Path("run/checkpoints").glob("shadow-*"))) == 2
    assert amm_jax.load_config("fine-tuned.toml").train.freeze == ["trunk"]
    assert amm_jax.load_config("shadows.toml").target == amm_jax.load_config("audit.toml").target
    assert names["results"]["models"][0]["test_accuracy"] > 0.9


def test_add_your_own_attack(follow):
    results, _ = follow("own-attack.md")
    assert auc_of(results, "gap") == auc_of(results, "gap_again") > 0.55
    assert auc_of(results, "loss", "true_logit") < auc_of(results, "loss")
    assert all(
        name in Path("run/report.html").read_text()
        for name in ("AR-gap", "true_logit", "steadiness")
    )

    Path("mine.py").write_text(
        Path("mine.py")
        .read_text()
        .replace("return -jnp", "return jnp")
        .replace("return predict(image[", "return -predict(image[")
    )
    edited = amm_jax.run_audit("mine.toml", "run", progress=False)
    assert auc_of(edited, "steadiness", "mfa") == pytest.approx(
        1 - auc_of(results, "steadiness", "mfa")
    )
    assert auc_of(edited, "loss", "true_logit") > auc_of(results, "loss")


def test_score_signals_from_another_framework(follow):
    assert auc_of(follow("signals.md")[0], "lira_online") > 0.55


def test_from_load_run_to_the_plot_of_a_new_attack(follow, small_run):
    shutil.copytree(small_run[0], "run")
    _, names = follow("notebook.md")
    assert auc_of(names["tried"], "gap") > 0.55
    assert [line.get_label() for line in names["axes"].lines] == ["combined", "gap"]


def test_the_released_guide_to_one_s_own_model_still_runs(follow, released, rng):
    torch = pytest.importorskip("torch")
    state, _ = torchvision_like.resnet("resnet18", np.zeros((1, 3, 8, 8)), classes=2)
    torch.save({name: torch.tensor(value) for name, value in state.items()}, "model.pt")
    write_sides(rng)
    results, names = follow("own-model.md", released / "docs")
    assert auc_of(results, "loss", "mfa") < auc_of(results, "loss")
    assert names["results"]["models"][0]["test_accuracy"] > 0.9


@pytest.mark.parametrize("page", ["own-attack.md", "signals.md"])
def test_the_other_released_guides_code_is_among_what_is_run_above(released, page):
    blocks = re.findall(r"```\w+\n.*?```", (released / "docs" / page).read_text(), re.DOTALL)
    assert blocks and [block for block in blocks if block not in (DOCS / page).read_text()] == []
