import json
import os
import shutil
import socket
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
# Only test_devices.py uses an accelerator, in a process of its own.
os.environ.setdefault("AMM_JAX_TEST_PLATFORMS", os.environ.get("JAX_PLATFORMS", ""))
os.environ["JAX_PLATFORMS"] = "cpu"

import hypothesis
import jax
import numpy as np
import pytest
import tomli_w

import amm_jax
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import RunFolder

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


def weights(out):
    """Every model, read back whole: the digest in a checkpoint's name is checked."""
    folder = RunFolder.open(out)
    return {
        path.name: Checkpoints(folder, path.name, pytest.fail).latest()[2]
        for path in out.glob("checkpoints/*")
    }


def assert_same_models(out, reference):
    ours, theirs = weights(out), weights(reference)
    assert ours.keys() == theirs.keys()
    for name, arrays in theirs.items():
        for key, expected in arrays.items():
            np.testing.assert_allclose(ours[name][key], expected, atol=1e-5)


def assert_same_run(out, reference):
    assert_same_models(out, reference[0])
    rows = json.loads((out / "results.json").read_text())["metrics"]
    np.testing.assert_allclose(
        [row["auc"] for row in rows], [row["auc"] for row in reference[1]["metrics"]], atol=2e-3
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, devices=2, module="amm_jax", folder=None, **variables):
    """The command line, or another module, in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | variables,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def two_hosts(*arguments, folders=(None, None), **variables):
    """The first has two devices, and the second one."""
    job = ("--coordinator", f"127.0.0.1:{free_port()}", "--hosts", 2)
    options = {"module": "loopback_host", **variables}
    return [
        start(*arguments, *job, "--host", host, devices=2 - host, folder=folders[host], **options)
        for host in (0, 1)
    ]


def finish(process, code=0):
    try:
        output = process.communicate(timeout=480)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


@pytest.fixture(scope="session")
def loopback(tmp_path_factory):
    """The variables of a process that dies if it reaches for anything but loopback."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    tests, library = Path(__file__).parent, tmp_path_factory.mktemp("guard") / "loopback.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, tests / "loopback.c", "-ldl"], check=True
    )
    paths = os.pathsep.join(map(str, (tests.parent, tests)))
    return {"LD_PRELOAD": str(library), "PYTHONPATH": paths}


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
