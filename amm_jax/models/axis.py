"""The geometry of a convolution or a pooling along one axis."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    before: int  # padding; a negative one cuts
    after: int
    dilation: int = 1  # the distance between taps
    spread: int = 1  # the distance between inputs, as in a transposed convolution

    @property
    def out(self) -> int:
        padded = self.before + (self.size - 1) * self.spread + 1 + self.after
        return (padded - (self.kernel - 1) * self.dilation - 1) // self.stride + 1

    @property
    def offsets(self) -> list[int]:
        """Where each tap lies for the first output, counted from the first input."""
        return [tap * self.dilation - self.before for tap in range(self.kernel)]

    @property
    def sources(self) -> Int[np.ndarray, "kernel out"]:
        """The input that each tap meets at each output, and -1 where it meets padding."""
        places = np.add.outer(self.offsets, np.arange(self.out) * self.stride)
        inputs, gap = np.divmod(places, self.spread)
        return np.where((gap == 0) & (inputs >= 0) & (inputs < self.size), inputs, -1)

    @property
    def is_empty(self) -> bool:
        """Whether no output depends on any input."""
        return not (self.sources >= 0).any()

    @property
    def live(self) -> slice:
        """The taps that meet the input somewhere; those outside only ever see padding."""
        taps = np.flatnonzero((self.sources >= 0).any(1))
        return slice(int(taps[0]), int(taps[-1]) + 1)

    @property
    def trimmed(self) -> "Axis":
        """The axis that gives the same outputs from the live taps alone."""
        first, stop = self.live.start, self.live.stop
        return self._replace(
            kernel=stop - first,
            before=self.before - first * self.dilation,
            after=self.after - (self.kernel - stop) * self.dilation,
        )

    @property
    def transposed(self) -> "Axis":
        """With the taps reversed, it takes a gradient from the outputs to the inputs."""
        before = (self.kernel - 1) * self.dilation - self.before
        after = self.before + (self.size - 1) * self.spread - (self.out - 1) * self.stride
        return Axis(self.out, self.kernel, self.spread, before, after, self.dilation, self.stride)

    @property
    def reads(self) -> Float[np.ndarray, "live out size"]:
        """For each live tap, the matrix that picks its inputs."""
        return np.equal.outer(self.sources[self.live], np.arange(self.size)).astype(float)

    @property
    def is_pointwise(self) -> bool:
        """Whether one tap is live, and it meets the inputs [::stride]."""
        return np.array_equal(self.sources[self.live], [range(0, self.size, self.stride)])
