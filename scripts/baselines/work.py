"""An audit's four kinds of work in PyTorch: as the paper's authors do them, and tuned."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baselines.networks import folded

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RATE = 0.01


class Style(NamedTuple):
    tuned: bool  # channels-last, folded and frozen weights, batched signals, fused SGD
    bfloat16: bool = False
    compiled: bool = False


class Baseline:
    def __init__(
        self,
        network: torch.nn.Module,
        shape: tuple[int, int, int],
        style: Style,
        batch_size: int,
        rate: float = RATE,
    ) -> None:
        self.style, self.batch_size = style, batch_size
        self.layout = torch.channels_last if style.tuned else torch.contiguous_format
        self.trained = copy.deepcopy(network).to(DEVICE, memory_format=self.layout).train()
        queried = copy.deepcopy(network).eval()
        if style.tuned:
            example = torch.zeros(1, *shape).permute(0, 3, 1, 2)
            queried = folded(queried, example).requires_grad_(False)
        self.query, self.step = (
            self._runner(queried.to(DEVICE, memory_format=self.layout)),
            self._runner(self.trained),
        )
        self.optimizer = torch.optim.SGD(
            self.trained.parameters(), rate, 0.9, weight_decay=5e-4, fused=style.tuned
        )

    def _runner(self, network: torch.nn.Module) -> Callable[[Tensor], Tensor]:
        options = {"freezing": not network.training}
        run = (
            torch.compile(network, dynamic=False, options=options)
            if self.style.compiled
            else network
        )

        def logits(images: Tensor) -> Tensor:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.style.bfloat16):
                return run(images.contiguous(memory_format=self.layout)).float()

        return logits

    def _each(
        self,
        work: Callable[[Tensor, Tensor], Tensor],
        images: np.ndarray,
        labels: np.ndarray,
        size: int,
    ) -> np.ndarray:
        x = (
            torch.from_numpy(images)
            .to(DEVICE)
            .permute(0, 3, 1, 2)
            .contiguous(memory_format=self.layout)
        )
        batches = zip(x.split(size), torch.from_numpy(labels).to(DEVICE).split(size), strict=True)
        return torch.cat([work(*batch) for batch in batches]).cpu().numpy()

    def _gradient(self, images: Tensor, labels: Tensor) -> Tensor:
        images = images.detach().requires_grad_()
        functional.cross_entropy(self.query(images), labels, reduction="sum").backward()
        return images.grad

    def margins(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        @torch.no_grad()
        def work(x: Tensor, y: Tensor) -> Tensor:
            logits = self.query(x)
            return logits.gather(1, y[:, None])[:, 0] - logits.scatter(
                1, y[:, None], -math.inf
            ).logsumexp(1)

        return self._each(work, images, labels, self.batch_size if self.style.tuned else 1)

    def norms(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        size = self.batch_size if self.style.tuned else 1
        return self._each(
            lambda x, y: self._gradient(x, y).abs().sum((1, 2, 3)), images, labels, size
        )

    def forge(
        self, images: np.ndarray, labels: np.ndarray, steps: int, epsilon: float = 4 / 255
    ) -> np.ndarray:
        def work(x: Tensor, y: Tensor) -> Tensor:
            low, high, momentum = (
                (x - epsilon).clamp(0, 1),
                (x + epsilon).clamp(0, 1),
                torch.zeros_like(x),
            )
            for k in range(steps):
                momentum.lerp_(self._gradient(x, y), 0.25)
                x = x.sub(
                    momentum.sign(), alpha=epsilon / 8 * (1 + math.cos(math.pi * k / steps))
                ).clamp_(low, high)
            return (x * 255).round().div(255).permute(0, 2, 3, 1)

        return self._each(work, images, labels, self.batch_size)

    def train(self, images: np.ndarray, labels: np.ndarray, epochs: int) -> np.ndarray:
        """With the data and its augmentation on the device. Returns the last loss."""
        height, width = images.shape[1:3]
        padded = functional.pad(torch.from_numpy(images).to(DEVICE), (0, 0, 4, 4, 4, 4))
        targets = torch.from_numpy(labels).to(DEVICE)
        down, across = (torch.arange(size, device=DEVICE) for size in (height, width))
        for _ in range(epochs):
            for rows in torch.randperm(len(images), device=DEVICE).split(self.batch_size):
                top, left, flip = torch.randint(0, 18, (3, len(rows), 1), device=DEVICE)
                columns = torch.where(flip < 9, across, across.flip(0)) + left // 2
                x = padded[rows[:, None, None], (down + top // 2)[:, :, None], columns[:, None]]
                loss = self.descend(x, targets[rows])
        return loss.cpu().numpy()

    def descend(self, images: Tensor, labels: Tensor) -> Tensor:
        """One step on 8-bit images [batch, height, width, channels]. Returns the loss before it."""
        logits = self.step(images.to(DEVICE).permute(0, 3, 1, 2) / 255)
        loss = functional.cross_entropy(logits, labels.to(DEVICE))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()
