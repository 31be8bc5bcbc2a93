"""PyTorch modules, converted or run as they are, against PyTorch's own numbers."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_training import recipe_with, trained

import amm_jax
from amm_jax import InputError
from amm_jax.models import tensors
from amm_jax.models.architecture import apply_training
from amm_jax.models.identity import model_digest
from amm_jax.models.model import adopt, calls_host, cautions, for_queries, has_gradients
from amm_jax.training import Trainer

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
SHAPE = (12, 10, 3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def images(rng):
    return rng.integers(0, 256, (3, *SHAPE)) / np.float32(255)


def as_tensor(images):
    return torch.tensor(np.asarray(images, np.float32)).permute(0, 3, 1, 2).contiguous()


def assert_agrees(model, module, images):
    """In the outputs, and in the gradient of a random mixture of them."""
    x = as_tensor(images).requires_grad_()
    expected = copy.deepcopy(module).eval()(x)
    expected = getattr(expected, "logits", expected)
    mixture = torch.randn_like(expected)
    gradient = torch.autograd.grad(expected, x, mixture)[0].permute(0, 2, 3, 1).numpy()

    def both(model, images):
        out, pull = jax.vjp(model, images)
        return out, pull(mixture.numpy())[0]

    found, found_gradient = jax.jit(both)(model, jnp.asarray(images, jnp.float32))
    expected = expected.detach().numpy()
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_allclose(found_gradient, gradient, atol=1e-3 * np.abs(gradient).max())


class Own(nn.Module):
    def __init__(self, num_classes=4, dropout=0.3):
        super().__init__()
        self.mean = torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1)  # no buffer
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.group_norm = nn.GroupNorm(2, 8)
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, groups=4, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(8, num_classes)

    def features(self, x):
        x = F.max_pool2d(F.gelu(self.group_norm(self.conv(x - self.mean))), 2)
        return self.dropout(self.block(x).mean((2, 3)))

    def forward(self, x):
        return self.head(self.features(x))


class Apply(nn.Module):
    """Flattens each function's result, and joins them."""

    def __init__(self, *functions):
        super().__init__()
        self.functions = functions
        self.layers = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))

    def forward(self, x):
        return torch.cat([function(x).flatten(1) for function in self.functions], 1)


def test_a_module_is_audited_in_inference_mode_and_left_as_it_was(images):
    module = Own()
    module(as_tensor(images))  # moves the running statistics
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = for_queries(module, SHAPE, images=images)
    assert module.training and torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert not calls_host(model)
    assert_agrees(model, module, images)
    expected = module.eval().features(as_tensor(images)).detach()
    np.testing.assert_allclose(model.features(images), expected, atol=1e-5)


OPERATORS = {
    "convolutions": lambda: Apply(
        nn.Conv2d(3, 6, (3, 2), (2, 1), (1, 0), 2, groups=3),
        nn.Conv2d(3, 2, 3, padding="same"),
        nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(3, 2, 3, padding=(1, 2), padding_mode="replicate"),
        nn.ConvTranspose2d(3, 6, 3, 2, 1, 1, groups=3),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 2, 3)),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 2, 1)),
    ),
    "pooling": lambda: Apply(
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, 3, 1, ceil_mode=True),
        nn.MaxPool2d(2, 1, dilation=2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((5, 3)),
        nn.AdaptiveMaxPool2d((1, 3)),
    ),
    "resizing": lambda: Apply(
        nn.Upsample((17, 7)),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.Upsample((5, 13), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, (5, 7), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, (5, 17), mode="bicubic", antialias=True),
    ),
    "activations": lambda: nn.Sequential(
        Apply(lambda x: 16 * x - 8),
        nn.Unflatten(1, (3, -1)),
        Apply(
            *(nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(3), nn.ELU(), nn.SELU(), nn.GELU("tanh")),
            *(nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Softplus(2), nn.Tanh()),
        ),
    ),
    "norms": lambda: Apply(
        nn.InstanceNorm2d(3, affine=True),
        nn.LayerNorm((12, 10)),
        nn.RMSNorm(10),
        lambda x: F.normalize(x, dim=2),
        lambda x: x.std((2, 3)),
        lambda x: x.clamp(0, 1),  # some pixels lie on the corners
    ),
    "moves": lambda: Apply(
        lambda x: x.chunk(2, -1)[1],
        lambda x: x[:, [2, 0], 1::3, -4:],
        lambda x: torch.stack(x.unbind(1)[::-1], 2).roll(2, 1),
        lambda x: F.pad(x, (1, -2, 0, 3), value=0.5).repeat(1, 2, 1, 1),
        lambda x: x.masked_fill(x > 0.7, 0).max(2).values,
        lambda x: torch.einsum("bchw,bdhw->bcd", x, x) / 100,
        nn.PixelUnshuffle(2),
    ),
    "attention": lambda: nn.Sequential(
        nn.Flatten(2), nn.Linear(120, 8), Apply(nn.TransformerEncoderLayer(8, 2, batch_first=True))
    ),
    "a batch size from len": lambda: Apply(lambda x: x.view(len(x), -1) * 2),
}


@pytest.mark.parametrize("family", OPERATORS)
def test_operators_give_pytorch_s_values_and_gradients(family, images):
    module = OPERATORS[family]()
    model = adopt(module, SHAPE, images)
    assert cautions(model) == []
    assert_agrees(model, module, images)


class Sorting(nn.Module):
    """Branches on its input, so it cannot be recorded."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(360, 4)

    def forward(self, x):
        rows = x.flatten(1)
        return self.head(rows.tanh() if rows.min() >= 0 else rows)


def test_what_cannot_be_converted_runs_in_pytorch_with_gradients(images):
    module = Sorting()
    model = adopt(module, SHAPE)
    assert calls_host(model) and has_gradients(model)
    assert "runs in PyTorch itself" in cautions(model)[0]
    assert_agrees(model, module, images)

    twin = nn.Sequential(nn.Flatten(), nn.Tanh(), module.head)
    labels, options = np.arange(3), {"method": "adaptive", "steps": 4}
    options["members"] = (images[::-1], labels)
    with pytest.warns(match="runs in PyTorch itself"):
        forged = amm_jax.forge(module, images, labels, **options).images
    expected = amm_jax.forge(twin, images, labels, **options).images
    assert (forged != images).any() and np.mean(forged == expected) > 0.99


def test_a_conversion_that_is_wrong_on_the_user_s_images_is_not_used(images):
    class Sly(nn.Module):
        def forward(self, x):
            out = x.mean((2, 3))
            return out if torch.compiler.is_exporting() else out + (x.amax((2, 3)) < 0.02)

    dark = images / 100
    assert not calls_host(adopt(Sly(), SHAPE))
    np.testing.assert_allclose(adopt(Sly(), SHAPE, dark)(dark), dark.mean((1, 2)) + 1, rtol=1e-5)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize(
    "function", [Rounding.apply, lambda x: x + (x.round() - x).detach(), lambda x: x.detach()]
)
def test_neither_rounding_nor_a_detached_trunk_hides_the_gradient(function, images):
    with torch.inference_mode():
        model = adopt(Apply(function), SHAPE)
    assert (jax.grad(lambda x: model(x).sum())(jnp.asarray(images)) == 1).all()


def test_a_last_softmax_or_sigmoid_is_taken_off_before_it_saturates(images):
    for outputs, last in ((3, nn.Softmax(1)), (1, nn.Sigmoid())):
        body = nn.Sequential(nn.Flatten(), nn.Linear(360, outputs))
        body[1].weight.data *= 1000
        logits = body(as_tensor(images)).detach().numpy()
        expected = np.column_stack([np.zeros(3), logits]) if outputs == 1 else logits
        found = adopt(nn.Sequential(body, last), SHAPE)(images)
        np.testing.assert_allclose(found, expected, atol=1e-2)


def test_modules_that_cannot_be_audited_are_refused():
    with pytest.raises(InputError, match="at random even after eval"):
        adopt(Apply(F.dropout), SHAPE)
    with pytest.raises(InputError, match=r"does not take images of shape \(12, 10, 1\)"):
        adopt(Sorting(), (12, 10, 1))


def test_the_digest_follows_the_weights_and_the_code():
    module = Own()
    first = model_digest(module, SHAPE)
    assert model_digest(for_queries(nn.DataParallel(module), SHAPE), SHAPE) == first
    module.mean += 0.01
    second = model_digest(module, SHAPE)
    module.head.bias.data += 0.01
    assert len({first, second, model_digest(module, SHAPE)}) == 3


def test_training_follows_pytorch_s_sgd_and_batch_norm(rng):
    module = Own(dropout=0.0)
    model = adopt(module, SHAPE)
    pixels, labels = rng.integers(0, 256, (8, *SHAPE), np.uint8), np.arange(8) % 4
    recipe = recipe_with(epochs=3, batch_size=8, warmup=0, flip=False, shift=0)
    found = trained(Trainer(model.architecture, recipe, SHAPE, 1), pixels, labels, model.variables)

    optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(module(as_tensor(pixels / 255)), torch.tensor(labels)).backward()
        optimizer.step()
        schedule.step()
    for name, value in tensors.flatten(found).items():
        expected = module.state_dict()[name.partition("/")[2]]
        np.testing.assert_allclose(value, expected, atol=2e-5, err_msg=name)


def test_dropout_drops_its_share_in_training_and_follows_the_key():
    model = adopt(nn.Sequential(nn.Dropout2d(0.5), nn.Flatten(), nn.Dropout(0.2)), (4, 4, 50))
    first, second = (
        apply_training(model.architecture, model.variables, jnp.ones((20, 4, 4, 50)), key)[0]
        for key in jax.random.split(jax.random.key(0))
    )
    np.testing.assert_allclose(np.unique(first), [0, 2.5])
    assert np.mean(first > 0) == pytest.approx(0.4, abs=0.04)
    assert np.mean(first.reshape(1000, 16).any(1)) == pytest.approx(0.5, abs=0.05)
    assert (first != second).any()


def test_fresh_weights_follow_the_seed_and_keep_nothing_of_the_module():
    module = Own()
    module.position = nn.Parameter(torch.randn(500))
    module.block[1].running_mean += 1
    architecture = adopt(module, SHAPE).architecture
    first, again, other = (
        amm_jax.init_model(architecture, jax.random.key(seed), SHAPE).variables
        for seed in (0, 0, 1)
    )
    jax.tree.map(np.testing.assert_array_equal, first, again)
    assert (first["params"]["conv.weight"] != other["params"]["conv.weight"]).all()
    assert abs(np.corrcoef(first["params"]["position"], module.position.detach())[0, 1]) < 0.2
    assert not first["buffers"]["block.1.running_mean"].any()
