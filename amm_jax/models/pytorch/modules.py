"""Private copies of PyTorch modules, and their weights as JAX variables."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
import torch
from jaxtyping import Float
from torch import nn

from amm_jax.errors import InputError
from amm_jax.models import modes, tensors
from amm_jax.models.architecture import Variables
from amm_jax.models.description import Normalisation
from amm_jax.models.tensors import Tensors


class _Normalise(nn.Module):
    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean = torch.as_tensor(mean, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)
        self.std = torch.as_tensor(std, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)

    def forward(self, x: Float[torch.Tensor, "b c h w"]) -> Float[torch.Tensor, "b c h w"]:
        return (x - self.mean) / self.std


def plain(module: nn.Module) -> nn.Module:
    """Without the wrappers for speed, and torchvision's test of `std`, which cannot be traced."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return plain(module.module)
    if hasattr(module, "_orig_mod"):  # of torch.compile
        return plain(module._orig_mod)
    if type(module).__name__ == "Normalize" and type(module).__module__.startswith("torchvision"):
        return _Normalise(module.mean, module.std)
    for name, child in list(module.named_children()):
        if (bare := plain(child)) is not child:
            setattr(module, name, bare)
    return module


def copied(module: nn.Module) -> nn.Module:
    """With its tensors on the CPU, also those that autograd made, as weight norm's are."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    known = {
        id(value): value.detach().to("cpu", copy=True)
        for value in attributes
        if isinstance(value, torch.Tensor)
    }
    try:
        # With gradients on, a TorchScript module's copy would be part of the original's graph.
        with torch.inference_mode(False), torch.no_grad():
            return copy.deepcopy(module, known)
    except Exception as error:  # whatever its attributes raise
        raise InputError(
            f"The module cannot be copied ({error}), and the audit works on a copy. Remove what "
            "copy.deepcopy fails on."
        ) from error


class Classifier(nn.Module):
    """Takes over a module: in float32 on the CPU, from pixels in [0, 1] to a tensor of outputs."""

    def __init__(self, module: nn.Module, normalisation: Normalisation | None = None) -> None:
        super().__init__()
        self.body = plain(module).to("cpu", torch.float32)
        self.normalisation = normalisation
        self.normalise = nn.Identity()
        if normalisation is not None:
            self.normalise = _Normalise(normalisation.mean, normalisation.std)
        self.eval()

    def forward(self, x: Float[torch.Tensor, "b c h w"]) -> Float[torch.Tensor, "b ..."]:
        if self.normalisation is not None and self.normalisation.reversed_channels:
            x = x.flip(1)
        out = self.body(self.normalise(x))
        if isinstance(out, Mapping):
            out = out.get("logits", out)
        out = getattr(out, "logits", out)
        if isinstance(out, tuple | list) and len(out) == 1:
            (out,) = out
        if not isinstance(out, torch.Tensor):
            raise InputError(
                f"The module returns a {type(out).__name__}. Wrap it in one that returns the "
                "logits alone."
            )
        return out

    def named_variables(self) -> dict[str, torch.Tensor]:
        """By full name. Buffers that a checkpoint would not hold, and masks, are constants."""
        saved = self.body.state_dict(keep_vars=True)
        buffers = {
            f"buffers/{name}": buffer
            for name, buffer in self.body.named_buffers()
            if name in saved and not buffer.isinf().any()
        }
        return {f"params/{name}": p for name, p in self.body.named_parameters()} | buffers

    def variables(self) -> Variables:
        variables: Variables = {"params": {}, "buffers": {}}
        for full_name, tensor in self.named_variables().items():
            collection, name = full_name.split("/", 1)
            variables[collection][name] = to_numpy(tensor)
        return variables

    def assign(self, variables: Variables) -> None:
        values = tensors.flatten(variables)
        with torch.no_grad():
            for name, tensor in self.named_variables().items():
                tensor.copy_(to_torch(values[name]))

    def answers(self, images: Float[np.ndarray, "b h w c"]) -> Float[np.ndarray, "b out"]:
        """PyTorch's own outputs. A module that answers at random is refused."""
        try:
            with torch.no_grad(), seeded(0):
                first, second = (to_numpy(self(channels_first(images))) for _ in range(2))
        except InputError:
            raise
        except Exception as error:  # whatever the user's forward raises
            raise InputError(
                f"The model does not take images of shape {images.shape[1:]}, given to it channels "
                f"first: {error}. Set data.size and data.channels as in its training."
            ) from error
        if not np.isfinite(first).all():
            raise InputError("The module returns NaN or infinity: that model has diverged.")
        if first.shape[:1] != images.shape[:1] or first.squeeze().ndim > 2:
            raise InputError(f"A model must return logits [batch, classes], not {first.shape}.")
        if np.abs(first - second).max() > 1e-4 * np.abs(first).max():
            raise InputError(
                "The module answers at random even after eval(). Pass training=self.training to "
                "F.dropout, and draw no noise in inference."
            )
        return first.reshape(len(images), -1)

    @contextlib.contextmanager
    def in_training(self, frozen: frozenset[str]) -> Iterator[None]:
        """Training mode, but for the layers whose variables are all `frozen`."""
        self.train()
        names = list(self.named_variables())
        for path, layer in self.body.named_modules():
            if modes.is_frozen(path.split(".") if path else [], names, frozen):
                layer.training = False
        try:
            yield
        finally:
            self.eval()


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy, in the type that JAX has for it."""
    array = (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def to_torch(array: np.ndarray) -> torch.Tensor:
    is_float = jax.dtypes.issubdtype(array.dtype, np.floating)
    return torch.tensor(array.astype(np.float32, copy=False) if is_float else array)


def state_shapes(module: nn.Module) -> dict[str, tuple[int, ...] | None]:
    """Of the tensors in its state dict. A lazy layer's take any shape."""
    state = module.state_dict(keep_vars=True).items()
    return {
        name: None if nn.parameter.is_lazy(value) else tuple(value.shape)
        for name, value in state
        if isinstance(value, torch.Tensor)
    }


def load_state(module: nn.Module, state: Tensors) -> None:
    module.load_state_dict({name: to_torch(value) for name, value in state.items()}, strict=False)


def channels_first(images: Float[np.ndarray, "b h w c"]) -> Float[torch.Tensor, "b c h w"]:
    return torch.tensor(np.asarray(images, np.float32)).permute(0, 3, 1, 2).contiguous()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds PyTorch's generator on the CPU, and leaves it as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def fixed_parameters(module: nn.Module) -> set[str]:
    """Those that need no gradient, unless none does, as in a module made ready for inference."""
    parameters = dict(module.named_parameters())
    fixed = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    return set() if fixed == set(parameters) else fixed


def reinitialised(module: nn.Module) -> nn.Module:
    """A copy that has forgotten its training. Parameters that it keeps fixed stay.

    A parameter that no layer knows how to draw, such as a position embedding, keeps only its mean
    and its spread.
    """
    fresh = copied(module)
    fixed = fixed_parameters(fresh)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for name, parameter in fresh.named_parameters():
            if name not in fixed and not nn.parameter.is_lazy(parameter):
                parameter.normal_(parameter.mean().item(), parameter.std(correction=0).item())
        for layer in fresh.modules():
            for method in ("reset_running_stats", "reset_parameters", "_reset_parameters"):
                if hasattr(layer, method):
                    getattr(layer, method)()
        for name in fixed:
            fresh.get_parameter(name).copy_(module.get_parameter(name))
    return fresh
