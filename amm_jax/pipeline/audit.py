"""The main job: data, models, queries, signals, scores, metrics, report."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from amm_jax.config import Config, ConfigSource, load_config
from amm_jax.config.reading import to_toml
from amm_jax.defence import probes
from amm_jax.digest import seed_from
from amm_jax.errors import InputError
from amm_jax.pipeline import calibrating, describing, kit, outputs, results, zoo
from amm_jax.pipeline.extensions import Extensions
from amm_jax.pipeline.forging import Forge, profile_members
from amm_jax.pipeline.lab import Queries, Subject
from amm_jax.pipeline.observing import Arena, Instruments, Observation, observe
from amm_jax.pipeline.plan import make_plan
from amm_jax.pipeline.scoring import joined, score_sets
from amm_jax.pipeline.study import Study, prepare
from amm_jax.progress import Progress
from amm_jax.report.findings import Trial
from amm_jax.runtime import devices
from amm_jax.runtime.folder import CONFIG, KIT, Location, RunFolder
from amm_jax.signals import Predict

_DEFAULT_EVALUATED = 2000


@contextlib.contextmanager
def claimed(out: Location, lock: str = "run", levels_up: int = 0) -> Iterator[RunFolder]:
    """The run folder, made and locked by the leading host."""
    with contextlib.ExitStack() as stack:
        if devices.is_leader():
            stack.enter_context(RunFolder.create(out, levels_up).lock(lock))
        devices.agree(True)
        yield RunFolder.open(out)


def _probing(study: Study) -> probes.Moves | None:
    if not study.plan.robust:
        return None
    config = study.config
    # A forger who lacks the secret, or any one of the records, cannot draw the same moves.
    seed = seed_from(config.seed, config.defence.secret, study.data.digest(study.split.pool))
    return probes.draw_moves(seed, probes.MOVES, *config.moves)


def _audit(study: Study) -> dict[str, Any]:
    config, lab, split = study.config, study.lab, study.split
    models = zoo.build_zoo(study)
    arena = Arena(models.target, models.shadows)
    instruments = Instruments.of(config, _probing(study), study.extensions.detectors)
    count = config.data.evaluate or (_DEFAULT_EVALUATED if study.data.is_member is None else None)
    members, non_members = (
        Queries.of(study.data, rows[:count]) for rows in (split.members, split.non_members)
    )
    population = Queries.of(study.data, split.population)

    def reference_of(arena: Arena) -> Observation | None:
        plain = dataclasses.replace(instruments, probing=None, detectors={})
        return (
            observe(lab, arena, plain, [population], "the population")[0]
            if len(population)
            else None
        )

    def set_up(target: Subject, inside: Queries, seen: Observation) -> Forge:
        profile = profile_members(lab, target, inside, seen, *config.moves)
        return Forge.of(
            config, lab, target, models.forger_shadows, profile, study.extensions.forgers, {}
        )

    honest, reference = (
        observe(lab, arena, instruments, [members, non_members], "honest records"),
        reference_of(arena),
    )
    calibration = calibrating.calibrate(
        study, models, instruments, set_up, population, joined(honest, reference)
    )
    forge = dataclasses.replace(
        set_up(models.target, members, honest[0]),
        aims=calibrating.aims(study, calibration, reference),
    )
    originals = non_members.first(config.forge.records)
    forgeries = {
        (variant, epsilon): forge(variant, epsilon, originals)
        for epsilon in dict.fromkeys(config.forge.epsilon)
        for name in study.plan.forgers
        for variant in forge.variants(name, config.forge.adaptive_weights)
    }
    forged = (
        observe(lab, arena, instruments, list(forgeries.values()), "forgeries") if forgeries else []
    )

    def trials_of(
        keys: list[tuple[str, float]], seen: list[Observation], reference: Observation | None
    ) -> list[Trial]:
        """The members come first in `seen`, and then the negatives that `keys` name."""
        positives, *negatives = score_sets(
            study.plan.attacks, calibration, seen, reference, population.labels
        )
        return [
            Trial(*key, positives, scores, seen[0].target[:, 0], s.target[:, 0])
            for key, scores, s in zip(keys, negatives, seen[1:], strict=True)
        ]

    trials = trials_of([("clean", 0.0), *forgeries], [*honest, *forged], reference)
    packed = kit.pack(study, forge, arena, instruments, trials)
    for i, (key, queries) in enumerate(forgeries.items(), 1):
        honest_trial = trials[0]
        if (
            key[0] in config.shadows.retrain_on
        ):  # the paper's IN shadows see the queries as received
            received = Arena(models.target, zoo.obtain(study, zoo.shadow_orders(study, queries)))
            seen = observe(
                lab,
                received,
                instruments,
                [members, non_members, queries],
                f"shadows retrained on {key[0]}",
            )
            honest_trial, trials[i] = trials_of([("clean", 0.0), key], seen, reference_of(received))
        if key[0] == "mfa":
            trials.append(results.mixed(honest_trial, trials[i]))

    evidence = describing.Evidence(
        arena, forge, calibration, (members, non_members), honest, forgeries, forged, trials
    )
    findings = describing.describe(study, evidence)
    if devices.is_leader():
        with lab.progress.task("Writing the report", 1):
            study.folder.write_arrays(KIT, packed)
            study.folder.write(CONFIG, to_toml(config))
            study.folder.write(
                "split.csv", outputs.to_csv(describing.roles(study, members, non_members))
            )
            outputs.publish(study.folder, findings)
    return findings.results


@contextlib.contextmanager
def opened_study(
    config: Config,
    extensions: Extensions,
    out: Location,
    progress: Progress,
    lock: str = "run",
    levels_up: int = 0,
) -> Iterator[Study]:
    devices.configure()
    extensions = extensions.with_config(config)
    plan = make_plan(config, extensions)
    with claimed(out, lock, levels_up) as folder:
        yield prepare(config, extensions, plan, folder, progress)


def audit_cell(config: Config, out: Location, progress: Progress, levels_up: int) -> dict[str, Any]:
    """An audit whose models and artifacts lie in a folder above its own."""
    with opened_study(config, Extensions(), out, progress, levels_up=levels_up) as study:
        return _audit(study)


def run_audit(
    config: ConfigSource = "digits",
    out: Location = "runs/audit",
    *,
    target: Predict | None = None,
    architecture: Any = None,
    optimizer: Any = None,
    attacks: Mapping[str, Callable[..., Any]] | None = None,
    forgers: Mapping[str, Callable[..., Any]] | None = None,
    detectors: Mapping[str, Callable[..., Any]] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Audits a model, writes the run folder `out`, and returns what its results.json holds.

    `config` is a preset's name, a TOML file, a mapping or a `Config`. The keyword arguments add
    the user's own code; docs/api.md gives their signatures.
    """
    extensions = Extensions(
        target, architecture, optimizer, attacks or {}, forgers or {}, detectors or {}
    )
    with opened_study(load_config(config), extensions, out, Progress(progress)) as study:
        return _audit(study)


def train_ensemble(
    config: ConfigSource,
    out: Location,
    shard: tuple[int, int] = (0, 1),
    *,
    architecture: Any = None,
    optimizer: Any = None,
    progress: bool = True,
) -> list[str]:
    """Trains the models of an audit, or shard I of N of them, and returns their names."""
    index, count = shard
    if not 0 <= index < count:
        raise InputError(
            f"There is no shard {index}/{count}. Shards count from 0: give 0/N up to (N-1)/N."
        )
    extensions, lock = (
        Extensions(None, architecture, optimizer),
        "run" if count == 1 else f"shard-{index}-of-{count}",
    )
    with opened_study(load_config(config), extensions, out, Progress(progress), lock) as study:
        return [subject.name for subject in zoo.obtain(study, zoo.orders(study)[index::count])]
