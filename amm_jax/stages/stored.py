"""calibration.npz: what later jobs need of a finished audit. It holds no image."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pydantic
from jaxtyping import Int, Shaped

from amm_jax import storage
from amm_jax.config import Config, load_config
from amm_jax.config.schema import Data
from amm_jax.data import labels, sources
from amm_jax.data.dataset import Dataset
from amm_jax.data.decoding import Format
from amm_jax.errors import InputError
from amm_jax.forgery.aware import Aim
from amm_jax.forgery.profile import MemberProfile
from amm_jax.models.probes import probes
from amm_jax.progress import Progress
from amm_jax.report.findings import Scores, Trial
from amm_jax.report.text_files import to_json
from amm_jax.results import Condition
from amm_jax.runtime import archive
from amm_jax.runtime.checkpoints import Checkpoints
from amm_jax.runtime.folder import CALIBRATION, Location, RunFolder
from amm_jax.runtime.runner import ModelHandle, Runner
from amm_jax.scores.robust import IMPRINT, ROBUST
from amm_jax.stages.handles import Restorer, given_model
from amm_jax.stages.load import Inputs, making_of, read_data
from amm_jax.stages.making import Making
from amm_jax.stages.screen import Screen
from amm_jax.stages.target import given_target
from amm_jax.stages.train import Ensemble
from amm_jax.stages.user_code import UserCode
from amm_jax.views import Moves

AS_AUDITED = ".as-audited"  # marks a folder of images that were scaled and cropped already
_MEMBERS = "members"
_PASS_THE_TARGET = "This run's target was given from Python. Pass it again, as target=."
Entry = tuple[str, str | None, str | None]  # a model's name, checkpoint and weights' digest


class Models(pydantic.BaseModel):
    target: tuple[Entry]
    references: list[Entry]  # the shadows
    forgers: list[Entry]


class Header(pydantic.BaseModel):
    config: dict[str, Any]
    classes: list[str]
    input_shape: tuple[int, ...]
    reading: Format = Format()
    model_name: str | None
    custom_architecture: bool
    target_digest: str | None  # of a given one
    subjects: Models
    # Of the first trained model on a fixed image, where its checkpoint alone does not settle them.
    probe_logits: list[float] | None = None
    # Of a given target on fixed images. Its digest may change with the machine or with JAX.
    target_logits: list[float] | None = None

    @property
    def identifies_models(self) -> bool:
        """If not, `migrate.open_models` knows a user's model by its answers on the data."""
        return "probe_logits" in self.model_fields_set


class ForClaims(NamedTuple):
    """What forgers know of the members and the scores, and what claims are judged by."""

    profile: MemberProfile | None = None
    aims: dict[str, Aim] = {}
    probing: Moves | None = None
    screen: Screen | None = None


class Stored(NamedTuple):
    header: pydantic.Json[Header]
    fingerprints: Shaped[np.ndarray, " n"]  # of the data set's rows
    trained_on: dict[str, Int[np.ndarray, " _"]] = {}
    profile: MemberProfile | None = None
    aims: dict[str, Aim] = {}
    probing: Moves | None = None
    screen: Screen | None = None
    scores: dict[str, Scores] = {}  # of "members", and of each condition's "LABEL EPSILON"

    def of_members(self) -> Scores:
        return self.scores[_MEMBERS]

    def of_non_members(self) -> dict[Condition, Scores]:
        keys = {key: key.split() for key in self.scores if key != _MEMBERS}
        return {Condition.parse(k[0], float(k[1])): self.scores[key] for key, k in keys.items()}


def _entries(models: Sequence[ModelHandle]) -> Any:
    return [(model.name, model.checkpoint, model.content) for model in models]


def _probe_logits(model: ModelHandle, input_shape: tuple[int, ...]) -> list[float]:
    with jax.default_matmul_precision("highest"):
        return model.load()(jax.device_put(probes(input_shape))).ravel().tolist()


def _alike(found: list[float], expected: list[float], tolerance: float) -> bool:
    """Within a share of the largest logit."""
    distance = tolerance * np.abs(expected).max()
    return len(found) == len(expected) and np.allclose(found, expected, rtol=0, atol=distance)


def header(config: Config, code: UserCode, inputs: Inputs, models: Ensemble) -> Header:
    probe_logits = None
    if isinstance(inputs.making, Making) and inputs.making.built_in is None:
        first = models.target if inputs.target is None else models.shadows[0]
        probe_logits = _probe_logits(first, inputs.data.input_shape)
    target_logits = None
    if inputs.target is not None:
        target_logits = _probe_logits(models.target, inputs.data.input_shape)
    return Header(
        config=config.model_dump(exclude_none=True),
        classes=list(inputs.data.classes),
        input_shape=inputs.data.input_shape,
        reading=inputs.reading,
        model_name=inputs.model_name,
        custom_architecture=code.architecture is not None,
        target_digest=None if inputs.target is None else models.target.digest,
        subjects=Models(
            target=_entries([models.target]),
            references=_entries(models.shadows),
            forgers=_entries(models.forger_shadows),
        ),
        probe_logits=probe_logits,
        target_logits=target_logits,
    )


def write(
    folder: RunFolder,
    described: Header,
    data: Dataset,
    models: Ensemble,
    for_claims: ForClaims,
    trials: Sequence[Trial],
) -> None:
    sets = {_MEMBERS: trials[0].members}
    for trial in (trial for trial in trials if trial.condition.side == "non_members"):
        sets[f"{trial.condition.label} {trial.condition.epsilon}"] = trial.negatives
    scores = {
        key: {name: values[name] for name in (ROBUST, IMPRINT) if name in values}
        for key, values in sets.items()
    }
    trained_on = {shadow.name: shadow.trained_on for shadow in models.shadows}
    text: Any = to_json(described.model_dump())
    stored = Stored(text, data.fingerprints, trained_on, *for_claims, scores)
    folder.write(CALIBRATION, archive.pack(stored))


class FinishedAudit:
    def __init__(self, location: Location, code: UserCode, progress: Progress) -> None:
        self.folder = RunFolder.open(location)
        arrays = self.folder.read_arrays(CALIBRATION)
        if arrays is None:
            raise InputError(
                f"{self.folder.path} holds no finished audit. Run `amm-jax audit` with that --out "
                "first."
            )
        self.stored = archive.unpack(Stored, arrays)
        self.header: Header = self.stored.header
        self.config = load_config(self.header.config)
        self.code = code.with_config(self.config)
        self.progress = progress
        height, width, channels = self.header.input_shape
        self.reading = self.header.reading._replace(size=(height, width), channels=channels)

    def _was_audited(self, target: ModelHandle) -> bool:
        header = self.header
        if target.digest == header.target_digest:
            return True
        expected = header.target_logits or []
        is_telling = len(set(expected)) > len(expected) / 2  # bare labels are alike in many models
        return is_telling and _alike(_probe_logits(target, header.input_shape), expected, 1e-4)

    def _given_target(self) -> ModelHandle:
        shape = self.header.input_shape
        target = given_target(self.config, self.code, shape, len(self.header.classes))
        if target is None:
            raise InputError(_PASS_THE_TARGET)
        handle = given_model(target, shape, np.zeros(0, int))
        if self.header.identifies_models and not self._was_audited(handle):
            raise InputError(
                "The target is not the one that this run audited, so its calibration does not "
                "hold. Run the audit again."
            )
        return handle

    @functools.cached_property
    def _restorer(self) -> Restorer:
        header = self.header
        if header.custom_architecture and self.code.architecture is None:
            raise InputError(
                "This run's architecture was given from Python. Pass it again, as architecture=."
            )
        has_target = header.target_digest is not None
        named = header.model_name or header.custom_architecture or self.code.train_function
        if has_target and not named and self.code.target is None:
            raise InputError(_PASS_THE_TARGET)  # the shadows have its architecture
        shape = header.input_shape
        restorer = Restorer(
            making_of(self.config, self.code, len(header.classes), shape, has_target)
        )
        if header.probe_logits is not None:
            first = header.subjects.references[0] if has_target else header.subjects.target[0]
            found = _probe_logits(self._trained(restorer, first, np.zeros(0, int)), shape)
            if not _alike(found, header.probe_logits, 1e-3):
                raise InputError(
                    "The architecture or train.init is not the one that this run trained, so its "
                    "calibration does not hold. Run the audit again."
                )
        return restorer

    def _trained(self, restorer: Restorer, entry: Entry, rows: np.ndarray) -> ModelHandle:
        name, checkpoint, content = entry
        checkpoints = Checkpoints(self.folder, str(checkpoint), self.progress.say)
        return restorer.handle(name, checkpoints, str(content), rows)

    def model(self, entry: Entry, rows: np.ndarray | None = None) -> ModelHandle:
        name, checkpoint, content = entry
        if checkpoint is None or content is None:
            return self._given_target()
        rows = self.stored.trained_on.get(name, np.zeros(0, int)) if rows is None else rows
        return self._trained(self._restorer, entry, rows)

    def open_models(self) -> tuple[Ensemble, Runner]:
        """The models, and a runner that keeps nothing."""
        entries = self.header.subjects
        shadows, own = (list(map(self.model, e)) for e in (entries.references, entries.forgers))
        models = Ensemble(self.model(entries.target[0]), shadows, own)
        batch_size = self.config.run.batch_size
        shape = self.header.input_shape
        return models, Runner(None, self.progress, shape, models.target, batch_size)

    def _reading_of(self, images: Location) -> Format:
        """As the audit's data was read. Forgeries were scaled and cropped already."""
        path = storage.absolute(images)
        folder = path if storage.is_dir(path) else path.parent
        if any(storage.exists(one / AS_AUDITED) for one in (folder, folder.parent)):
            return self.reading._replace(crop=1.0)
        return self.reading

    def _noted(self, data: Dataset) -> Dataset:
        for note in data.notes:
            self.progress.say(note)
        return data

    def read(self, images: Location) -> Dataset:
        """Labelled images, with the run's class numbers."""
        data = read_data(Data.model_construct(source=str(images)), self._reading_of(images))
        return labels.resolve(self._noted(data), self.header.classes, len(self.header.classes))

    def read_unlabelled(self, images: Location) -> Dataset | None:
        """None if the images have labels."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            data = sources.load_unlabelled(Path(images), self._reading_of(images), Path(scratch))
        if data is None:
            return None
        return dataclasses.replace(self._noted(data), classes=tuple(self.header.classes))
