import os
import subprocess
import sys
import tempfile
from pathlib import Path

# One compilation cache for the test session and its subprocesses, and never the user's.
if "AMM_JAX_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["AMM_JAX_TEST_CACHE"] = _cache.name
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["AMM_JAX_TEST_CACHE"]
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"

import hypothesis
import jax
import numpy as np
import pytest
import tomli_w

import amm_jax

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("quick")

RELEASED = "df7bbd0"
# A whole audit in seconds: the paper's forger, every attack, and no robust score.
SMALL = {
    "base": "digits",
    "data": {"train_size": 200, "population": 100},
    "train": {"epochs": 20},
    "shadows": {"count": 4},
    "forge": {"methods": ["mfa"], "steps": 16},
    "defence": {"robust": False},
}


def small(**overrides):
    return amm_jax.load_config(SMALL, {key.replace("__", "."): v for key, v in overrides.items()})


def auc_of(results, score, against="clean"):
    (row,) = (r for r in results["metrics"] if (r["score"], r["against"]) == (score, against))
    return row["auc"]


def start(*arguments, devices=2, **variables):
    """The command line in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "amm_jax", *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, code=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


@pytest.fixture(scope="session")
def small_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "small.toml"
    path.write_text(tomli_w.dumps(SMALL))
    return path


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("small")
    return out, amm_jax.run_audit(small(), out, progress=False)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The files of the release that wrote format 1."""
    command = ["git", "-C", Path(__file__).parent.parent, "archive", RELEASED]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def computed(monkeypatch):
    """The names of the programs that run, as opposed to being read back, while the test runs."""
    from amm_jax.runtime import runner

    names, real = [], runner.map_records

    def counting(program, *arguments):
        names.append(program.name)
        return real(program, *arguments)

    monkeypatch.setattr(runner, "map_records", counting)
    return names


@pytest.fixture
def compilations():
    """The names of the functions that are lowered for compiling while the test runs."""
    seen = []

    def listen(event, duration, fun_name="", **_):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
