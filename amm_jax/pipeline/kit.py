"""What `forge` and `verify` need of a finished audit. It holds no image and needs no data set."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from amm_jax.config import Config, load_config
from amm_jax.defence import probes, robust
from amm_jax.errors import InputError
from amm_jax.forgery import aware
from amm_jax.models import tensors
from amm_jax.models.model import map_pixels
from amm_jax.pipeline.extensions import Extensions
from amm_jax.pipeline.forging import Forge, MemberProfile
from amm_jax.pipeline.lab import Lab, Subject
from amm_jax.pipeline.observing import Arena, Instruments
from amm_jax.pipeline.study import Study, given_target, make_architecture, model_digest
from amm_jax.pipeline.zoo import stored_subject
from amm_jax.progress import Progress
from amm_jax.report.findings import Trial
from amm_jax.runtime import devices
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import KIT, Arrays, RunFolder


@dataclasses.dataclass(frozen=True)
class Kit:
    config: Config
    classes: list[str]
    forge: Forge
    arena: Arena
    instruments: Instruments
    parameters: robust.Parameters | None
    fingerprints: np.ndarray  # of the data set's rows
    scores: dict[str, Arrays]  # `robust` and `imprint` of "members", "clean" and each forger


def pack(
    study: Study, forge: Forge, arena: Arena, instruments: Instruments, trials: Sequence[Trial]
) -> Arrays:
    references = arena.shadows[: 2 * instruments.references]
    subjects = {"target": [arena.target], "references": references, "forgers": forge.shadows}
    sets = {"members": trials[0].members} | {
        f"{t.against} {t.epsilon}": t.negatives for t in trials if not t.against.startswith("mix:")
    }
    kept = {
        name: {key: scores[key] for key in ("robust", "imprint") if key in scores}
        for name, scores in sets.items()
    }
    header = {
        "config": study.config.model_dump(exclude_none=True),
        "classes": study.data.classes,
        "input_shape": study.data.input_shape,
        "model_name": study.model_name,
        "custom_architecture": study.extensions.architecture is not None,
        "target_digest": study.given and study.given.digest,
        "subjects": {
            role: [(s.name, s.checkpoint, s.content) for s in group]
            for role, group in subjects.items()
        },
        "aims": list(forge.aims),
        "scores": {name: list(scores) for name, scores in kept.items()},
    }
    arrays = {
        "profile": forge.profile,
        "aims": dict(forge.aims),
        "probing": instruments.probing,
        "scores": kept,
        "trained_on": {subject.name: subject.trained_on for subject in references},
        "fingerprints": study.data.fingerprints,
    }
    return tensors.flatten(arrays) | {"header": np.array(json.dumps(header))}


def open_kit(location: Any, extensions: Extensions, progress: Progress) -> Kit:
    folder = RunFolder.open(location)
    arrays = folder.read_arrays(KIT)
    if arrays is None:
        raise InputError(
            f"{folder.path} holds no finished audit. Run `amm-jax audit` with that --out first."
        )
    header = json.loads(str(arrays["header"]))
    config = load_config(header["config"])
    extensions, shape, classes = (
        extensions.with_config(config),
        tuple(header["input_shape"]),
        len(header["classes"]),
    )

    def subject(name: str, checkpoint: str | None, content: str) -> Subject:
        rows = arrays.get(f"trained_on/{name}", np.zeros(0, int))
        if checkpoint is not None:
            if header["custom_architecture"] and extensions.architecture is None:
                raise InputError(
                    "This run's architecture was given from Python. Pass it again, as "
                    "architecture=."
                )
            architecture = make_architecture(extensions.architecture, header["model_name"], classes)
            return stored_subject(
                name,
                Checkpoints(folder, checkpoint, progress.say),
                content,
                architecture,
                shape,
                rows,
            )
        target = given_target(config, extensions, shape, classes)
        if target is None:
            raise InputError("This run's target was given from Python. Pass it again, as target=.")
        if model_digest(target, shape) != header["target_digest"]:
            raise InputError(
                "The target is not the one that this run audited, so its calibration does not "
                "hold. Run the audit again."
            )
        return Subject(name, header["target_digest"], lambda: target, rows)

    (target,), references, own = (
        [subject(*entry) for entry in header["subjects"][role]]
        for role in ("target", "references", "forgers")
    )
    has_robust = "robust" in header["aims"]
    structure = {
        "profile": tensors.blank(MemberProfile),
        "aims": {
            name: tensors.blank(robust.Parameters if name in robust.NAMES else aware.Aim)
            for name in header["aims"]
        },
        "probing": tensors.blank(probes.Moves) if has_robust else None,
        "scores": {name: dict.fromkeys(keys, 0) for name, keys in header["scores"].items()},
    }
    stored = tensors.restore(structure, arrays)
    fitting = devices.default_batch_size(map_pixels(target.load(), shape))
    lab = Lab(None, progress, shape, config.run.batch_size or fitting)
    forge = Forge.of(
        config, lab, target, own, stored["profile"], extensions.forgers, stored["aims"]
    )
    instruments = Instruments.of(config, stored["probing"], {})
    parameters = stored["aims"].get("robust")
    return Kit(
        config,
        header["classes"],
        forge,
        Arena(target, references),
        instruments,
        parameters,
        arrays["fingerprints"],
        stored["scores"],
    )
