"""Times amm-jax against PyTorch, interleaved in one run, and prints Markdown tables.

    python scripts/benchmark.py [--only TABLE ...] [--families FAMILY ...] [--compile]

It needs the `benchmark` extra, the `torch` one for the table of families, and no network. It runs
on a GPU if both libraries see one. docs/performance.md gives the method.
"""

import argparse
import functools
import os
import platform
import resource
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import numpy as np
from contest import (
    CIFAR,
    CONVERTED,
    FLAX,
    KINDS,
    OURS,
    OURS_BFLOAT16,
    OURS_DEFAULT,
    REPEATS,
    Contest,
    Shape,
    race,
    recipe_with,
    train_models,
)

import amm_jax
from amm_jax import attacks as formulas
from amm_jax.models.model import Model
from amm_jax.runtime import devices

HEADLINE = ("resnet18", "others", "small", "users")
# The batches that each family forges, and its steps of forging and of training. A call of
# amm-jax's gets its memory afresh, which takes about half a step: the cheap models need many.
FAMILY_WORK = {
    "resnet-50": (1, 8),
    "vit-base": (1, 4),
    "mobilenetv3": (2, 16),
    "efficientnet-b0": (2, 8),
    "convnext": (1, 6),
    "densenet": (1, 8),
    "swin": (1, 5),
}


def show(*cells: object) -> None:
    def text(cell: object) -> str:
        return (
            format(cell, ".3g" if cell < 100 else ".0f") if isinstance(cell, float) else str(cell)
        )

    print(f"| {' | '.join(map(text, cells))} |", flush=True)


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    show(*columns)
    show(*["---"] * len(columns))


def scaled(count: int) -> int:
    """An accelerator needs more work for a run to last."""
    return count if jax.default_backend() == "cpu" else 8 * count


def processor() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    if sys.platform != "linux":
        return platform.processor()
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    return f"{fields.get('model name', platform.machine())} (family {fields.get('cpu family')})"


@functools.cache
def matrix_rate() -> float:
    matrix = jax.numpy.ones((1536, 1536) if jax.default_backend() == "cpu" else (8192, 8192))
    product = functools.partial(jax.numpy.matmul, matrix, matrix, precision="highest")
    return 2 * len(matrix) ** 3 / race({"": product})[0][""]


def direct_flops(model: Model, shape: Shape) -> float:
    """Of one image's forward pass with plain convolutions, less the taps that see only padding."""
    _, state = jax.eval_shape(
        lambda: model.architecture.apply(
            model.variables, np.zeros((1, *shape), np.float32), capture_intermediates=True
        )
    )
    layers = {
        name: layer["kernel"]
        for name, layer in model.variables["params"].items()
        if "kernel" in layer
    }
    return sum(
        2.0 * kernel.size * np.prod(state["intermediates"][name]["__call__"][0].shape[:-1])
        for name, kernel in layers.items()
    )


def resnet18(styles: dict[str, Any]) -> None:
    contest = Contest("resnet18", CIFAR, 128, styles, batches=scaled(16))
    floor = 128e3 * direct_flops(contest.model, CIFAR) / matrix_rate()
    titles = [f"PyTorch, {title}" for title in styles]
    header(
        "ResNet-18 at 32x32, in ms per 128 images:",
        "work",
        *titles,
        "amm-jax, float32",
        "amm-jax, default",
        "float32 speed-up",
        "default against fastest",
        "floor / time",
        "compile, s",
    )
    timings = {}
    for kind, steps, passes in zip(KINDS, (48, 10, 1, 1), (3, 2, 1, 2), strict=True):
        ms, compiling = timings[kind] = contest.time(kind, scaled(steps))
        equal = min(ms[title] for title, style in styles.items() if not style.bfloat16)
        fastest, default = min(ms[title] for title in styles), ms.get(OURS_DEFAULT)
        show(
            kind,
            *(ms[title] for title in styles),
            ms[OURS],
            default or "",
            f"{equal / ms[OURS]:.2f}x",
            f"{fastest / default:.2f}x" if default else "",
            f"{passes * floor / ms[OURS]:.0%}",
            compiling,
        )
    print(f"\nTraining in bfloat16 takes amm-jax {timings['training'].ms[OURS_BFLOAT16]:.0f} ms.")


def forging(styles: dict[str, Any]) -> None:
    """The authors' way is linear in the images, so one batch of it is timed and scaled."""
    contest = Contest("resnet18", CIFAR, 128, {"authors": styles["authors"]}, batches=16)
    model, x, y = contest.model, contest.images[:2000], contest.labels[:2000]
    runs = {
        "ours": lambda: amm_jax.forge(model, x, y, method="mfa_fast").images,
        "theirs": lambda: contest.theirs["authors"].forge(x[:128], y[:128], 100),
    }
    seconds, _, forged = race(runs, repeats=0)
    gains = [
        float(
            np.mean(
                amm_jax.margins(model, images[:128], y[:128])
                - amm_jax.margins(model, x[:128], y[:128])
            )
        )
        for images in forged.values()
    ]
    header(
        "Forging 2,000 images, first call:",
        "authors' MFA, s",
        "mfa_fast, s",
        "speed-up",
        "margin gained: authors'",
        "mfa_fast",
    )
    theirs = seconds["theirs"] * 2000 / 128
    show(theirs, seconds["ours"], f"{theirs / seconds['ours']:.1f}x", gains[1], gains[0])


def small(styles: dict[str, Any]) -> None:
    from baselines.networks import Network
    from baselines.work import Baseline

    header(
        "64 small models, 40 steps of 128 each, in seconds:",
        "model",
        "PyTorch loop",
        "amm-jax",
        "speed-up",
        "compile, s",
    )
    for name, shape in (("mlp", (8, 8, 1)), ("mlp", (28, 28, 1)), ("cnn", (28, 28, 1))):
        contest = Contest(name, shape, 128, {}, batches=10)
        data = contest.pixels, contest.labels
        contest.check_training()

        def loop(name: str = name, shape: Shape = shape, data: Any = data) -> list[np.ndarray]:
            return [
                Baseline(Network(name, shape), shape, styles["float32"], 128).train(*data, 4)
                for _ in range(64)
            ]

        ours = functools.partial(
            train_models, contest.model, *data, recipe_with(epochs=4, learning_rate=0.01)
        )
        compiling = race({"": functools.partial(ours, 1)}, 1)[1][""]
        best = race({"ours": functools.partial(ours, 64), "theirs": loop}, 0)[0]
        show(
            f"{name} {shape[0]}x{shape[1]}",
            best["theirs"],
            best["ours"],
            f"{best['theirs'] / best['ours']:.2f}x",
            compiling,
        )


def _label(name: str, shape: Shape) -> str:
    return f"{name} {'x'.join(map(str, shape))}"


def _speed_up(ms: dict[str, float], styles: dict[str, Any]) -> str:
    ours = ms[OURS]
    return f"{min(ms[title] for title in styles) / ours:.2f}x ({ours:.0f})"


def _speed_ups(
    title: str,
    cases: list[tuple[str, Shape, int, int]],
    kinds: tuple[str, ...],
    styles: dict[str, Any],
) -> None:
    """A case is a model, its images' shape, the batch size, and the number of batches."""
    header(
        f"{title}, as speed-ups over {' or '.join(styles)} (amm-jax's ms per 128 images):",
        "model",
        "batch",
        *kinds,
    )
    for name, shape, batch, batches in cases:
        contest, cells = Contest(name, shape, batch, styles, scaled(batches)), []
        for kind in kinds:
            ms, _ = contest.time(kind, scaled(8 if kind == "training" else 4))
            cells.append(_speed_up(ms, styles))
        show(_label(name, shape), batch, *cells)
        jax.clear_caches()


def others(styles: dict[str, Any]) -> None:
    cases = [
        ("wrn28_2", CIFAR, 128, 4),
        ("resnet18_3x3", CIFAR, 64, 4),
        ("resnet18", (224, 224, 3), 16, 4),
    ]
    _speed_ups("Other models", cases, KINDS, styles)


def shapes(styles: dict[str, Any]) -> None:
    cases = [
        ((28, 28, 1), 128, 2),
        ((64, 64, 3), 32, 2),
        ((24, 40, 3), 128, 2),
        (CIFAR, 1, 1),
        (CIFAR, 100, 1),
    ]
    _speed_ups("Odd shapes", [("resnet18", *case) for case in cases], KINDS[1:3], styles)


def _own_models(
    title: str, cases: list[tuple[str, Shape, int, int, int]], repeats: int, styles: dict[str, Any]
) -> None:
    """A case is a model, its images' shape, the batch size, the batches, and the steps."""
    header(
        f"{title}, as speed-ups over float32 (amm-jax's ms per 128 images):",
        "model",
        "batch",
        *KINDS[:2],
        "first training step, s",
        "first forging step, s",
    )
    for name, shape, batch, batches, steps in cases:
        contest = Contest(name, shape, batch, styles, batches)
        timed = contest.time_steps(steps), contest.time_forging(steps, repeats)
        cells = [_speed_up(ms, styles) for ms, _ in timed]
        show(_label(name, shape), batch, *cells, *(compiling for _, compiling in timed))
        jax.clear_caches()


def users(styles: dict[str, Any]) -> None:
    cases = [(name, CIFAR, 128, scaled(2), scaled(8)) for name in (FLAX, CONVERTED)]
    _own_models("A user's ResNet-18", cases, REPEATS, styles)


def families(styles: dict[str, Any], names: Iterable[str]) -> None:
    cases = [(name, (224, 224, 3), 8, *FAMILY_WORK[name]) for name in names]
    _own_models("Converted from timm and transformers", cases, 0, styles)


def all_attacks(signals: amm_jax.Signals) -> list[jax.Array]:
    placed = jax.device_put(signals)
    names = ("loss", "attack_r", "lira_online", "lira_offline", "rmia", "rmia_online")
    return [getattr(formulas, name)(placed) for name in names]


def attacks_alone() -> None:
    header(
        "All six attacks, 10,000 population points:",
        "records",
        "shadows",
        "s",
        "compile, s",
        "peak memory, MB",
    )
    rng = np.random.default_rng(0)
    for records, shadows in ((50_000, 64), (500_000, 64), (50_000, 640)):
        in_mask = (np.arange(shadows)[:, None] % 2).astype(bool) ^ (rng.random(records) < 0.5)
        values = [
            rng.standard_normal(shape, np.float32)
            for shape in (records, (shadows, records), 10_000, (shadows, 10_000))
        ]
        signals = amm_jax.Signals(*values[:2], in_mask, *values[2:])
        best, first, _ = race({"": functools.partial(all_attacks, signals)})
        show(records, shadows, best[""], first[""], peak_memory())


def attacks(_: dict[str, Any]) -> None:
    """In a process of its own, so that the peak memory is the attacks'."""
    subprocess.run([sys.executable, __file__, "--attacks-alone"], check=True)


def peak_memory() -> int:
    """In MB. On Linux ru_maxrss would count the parent process's too."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


def main() -> None:
    tables = (resnet18, forging, small, others, shapes, users, families, attacks)
    parts = {part.__name__: part for part in tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=HEADLINE)
    parser.add_argument("--families", nargs="+", choices=FAMILY_WORK, default=list(FAMILY_WORK))
    parser.add_argument(
        "--compile", action="store_true", help="try torch.compile on the other models too"
    )
    parser.add_argument("--attacks-alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    parts["families"] = functools.partial(families, names=options.families)
    devices.configure()
    jax.config.update("jax_enable_compilation_cache", False)
    if options.attacks_alone:
        return attacks_alone()

    import torch
    from baselines.work import DEVICE, Style

    if (DEVICE == "cpu") != (jax.default_backend() == "cpu"):
        sys.exit(
            f"PyTorch would run on {DEVICE} and JAX on {jax.default_backend()}. Install builds "
            "for the same device."
        )
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    styles = {"authors": Style(False), "float32": Style(True)}
    # Without the instructions for it, PyTorch's bfloat16 convolution is a slow reference loop.
    if DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        styles["bfloat16"] = Style(True, bfloat16=True)
    print(
        f"{processor()}, {devices.describe()}, torch {torch.__version__}, Python "
        f"{platform.python_version()}. XLA's float32 matrix rate is {matrix_rate() / 1e9:.0f} "
        "GFLOP/s."
    )
    for name in options.only:
        chosen = styles if name in ("resnet18", "forging") else {"float32": styles["float32"]}
        compiled = (
            {"compiled": Style(True, compiled=True)}
            if name in ("resnet18", "others")[: 1 + options.compile]
            else {}
        )
        parts[name](chosen | compiled)
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    gpu = (
        f"; on the GPU, JAX {on_device >> 20} MB and PyTorch "
        f"{torch.cuda.max_memory_allocated() >> 20} MB"
        if on_device
        else ""
    )
    print(f"\nPeak memory of this process, with both libraries: {peak_memory()} MB{gpu}.")


if __name__ == "__main__":
    main()
