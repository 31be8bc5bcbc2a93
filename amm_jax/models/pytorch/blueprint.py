"""A way to build a PyTorch architecture, and the loading of saved weights into it."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from amm_jax.errors import InputError
from amm_jax.models import tensors
from amm_jax.models.description import Description, Normalisation
from amm_jax.models.heads import require_head
from amm_jax.models.model import Model
from amm_jax.models.pytorch import state_dicts
from amm_jax.models.tensors import Tensors

if TYPE_CHECKING:
    from amm_jax.models.pytorch.converted import Converted

_GUESSED_CLASSES = 2


@dataclasses.dataclass(frozen=True)
class Blueprint:
    build: Callable[[int], Any]  # a new module with that many classes
    description: Description = dataclasses.field(default_factory=Description)
    # Brings weights that an older release of its library saved to the module's names and sizes.
    upgrade: Callable[[Tensors, Any], Tensors] | None = None

    @classmethod
    def of_module(cls, module: Any) -> "Blueprint":
        """Its classes stay as they are, and nothing of its training is kept."""
        from amm_jax.models.pytorch.modules import reinitialised

        return cls(lambda _: reinitialised(module))

    def _module(self, classes: int) -> Any:
        from amm_jax.models.pytorch.modules import copied, plain, seeded

        with seeded(0):
            return plain(copied(self.build(classes)))

    def architecture(
        self, classes: int, normalisation: Normalisation | None, module: Any = None
    ) -> "Converted":
        """Around `module`, or around a new one."""
        from amm_jax.models.pytorch.converted import Converted

        module = self._module(classes) if module is None else module
        return Converted(module, normalisation, functools.partial(self.build, classes))

    def _matched(self, module: Any, weights: Tensors) -> "_Match":
        match = _match(module, weights)
        if match.is_whole or self.upgrade is None:
            return match
        try:
            upgraded = _match(module, self.upgrade(match.under_own_names, module))
        except (KeyError, IndexError, AttributeError, RuntimeError, AssertionError, ValueError):
            return match  # they are not this architecture's, which the caller says
        return max(match, upgraded, key=lambda m: len(m.found))

    def _filled(
        self, module: Any, match: "_Match", classes: int, normalisation: Normalisation | None
    ) -> Model:
        from amm_jax.models.pytorch.modules import load_state

        load_state(module, match.found)
        architecture = self.architecture(classes, normalisation, module)
        tensors.require_finite(tensors.flatten(architecture.classifier.variables()))
        return Model(architecture, architecture.variables())

    def load(self, weights: Tensors, normalisation: Normalisation | None) -> Model:
        """The model that has exactly these weights, with as many classes as they have."""
        classes = _GUESSED_CLASSES
        module = self._module(classes)
        match = self._matched(module, weights)
        if resized := {value.shape[0] for value in match.misshapen.values() if value.ndim}:
            classes = min(resized)
            module = self._module(classes)
            match = self._matched(module, weights)
        match.refuse_lacking(match.lacking)
        state_dicts.refuse_extra(match.extra)
        return self._filled(module, match, classes, normalisation)

    def load_trunk(
        self,
        weights: Tensors,
        normalisation: Normalisation | None,
        classes: int,
        input_shape: tuple[int, ...],
    ) -> tuple[Model, frozenset[str]]:
        """A model with a new head, and the full names of the variables of that head.

        The weights may have one layer, their own head, that the architecture has no place for.
        """
        module = self._module(classes)
        match = self._matched(module, weights)
        model = self._filled(module, match, classes, normalisation)
        head = require_head(model.architecture, input_shape, "train.init")
        layer = head.weight.removeprefix("params/").rpartition(".")[0]
        holder, _, last = layer.rpartition(".")
        new = f"{holder if holder and last.isdigit() else layer}."  # all of a Sequential head
        match.refuse_lacking([name for name in match.lacking if not name.startswith(new)])
        if len({name.partition(".")[0] for name in match.extra}) > 1:
            state_dicts.refuse_extra(match.extra)
        names = tensors.by_name(model.variables)
        lacking = [name for name in names if name.partition("/")[2] in match.lacking]
        return model, frozenset([*lacking, *head.names])


@dataclasses.dataclass(frozen=True)
class _Match:
    under_own_names: Tensors
    found: Tensors  # by the module's names
    misshapen: Tensors
    lacking: dict[str, tuple[int, ...]]  # the shapes of the missing and the misshapen
    extra: list[str]

    @property
    def is_whole(self) -> bool:
        return not self.lacking and not self.extra

    def refuse_lacking(self, names: Collection[str]) -> None:
        for name in names:
            own = self.misshapen.get(name)
            found = "is missing" if own is None else f"has shape {own.shape}"
            raise InputError(
                f"The weights do not fit the architecture: {name} {found}, and should have shape "
                f"{self.lacking[name]}."
            )


def _match(module: Any, weights: Tensors) -> _Match:
    from amm_jax.models.pytorch.modules import state_shapes

    shapes = state_shapes(module)
    names = {state_dicts.unwrapped(name): name for name in shapes}
    inside, outside = state_dicts.under_own_names(weights, names)
    prefix, held = state_dicts.best_prefix(names, inside)  # the module may wrap the saved one
    if held <= len(inside.keys() & names.keys()):
        prefix = ""
    placed = {names[prefix + n]: value for n, value in inside.items() if prefix + n in names}
    found = {n: value for n, value in placed.items() if shapes[n] in (None, value.shape)}
    return _Match(
        inside,
        found,
        {name: value for name, value in placed.items() if name not in found},
        {
            name: shape or ()
            for name, shape in shapes.items()
            if name not in found and not name.endswith("num_batches_tracked")
        },
        [*outside, *(name for name in inside if prefix + name not in names)],
    )
