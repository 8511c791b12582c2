"""The only source of privacy noise and of sampling decisions: an AES-256 key stream."""

import hashlib
import json
import math
import os
from typing import NoReturn, Self

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from dpvger.base.files import Array

TAIL = 2.0**-20


class Randomness:
    """Make one with `secret()` for each attempt at a release, and let it go afterwards."""

    def __init__(self, key: bytes, *, private: bool) -> None:
        self._stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self.private = private

    @classmethod
    def secret(cls) -> Self:
        """A fresh key from the operating system, which is never stored."""
        return cls(os.urandom(32), private=True)

    @classmethod
    def seeded(cls, *seed: str | int) -> Self:
        """For research on public data. Whatever it touches is marked as not private."""
        return cls(hashlib.sha256(json.dumps(seed).encode()).digest(), private=False)

    def uniform(self, size: int) -> Tensor:
        """Float64 multiples of 2^-53 in (0, 1], on the CPU."""
        words = np.empty(size + 2, "<u8")  # The cipher asks for a block to spare.
        self._stream.update_into(bytes(8 * size), words.view(np.uint8).data)
        words >>= 11
        draws = words[:size].view("<i8").astype(np.float64)
        draws += 1
        draws *= 2.0**-53
        return torch.from_numpy(draws)

    def normal(self, size: int) -> Tensor:
        """Float64 standard normal draws by the Box-Muller transform, on the CPU.

        NumPy is quicker at arithmetic, and PyTorch at logarithms and cosines.
        """
        draws = np.empty((2, pairs := (size + 1) // 2))
        radius, angle = np.sqrt(2 * self._exponential(pairs)), self.uniform(pairs).mul_(2 * math.pi)
        np.multiply(radius, angle.cos().numpy(), out=draws[0])
        np.multiply(radius, angle.sin_().numpy(), out=draws[1])
        return torch.from_numpy(draws.ravel()[:size])

    def _exponential(self, size: int) -> Array:
        """Draws with no upper end: noise that stopped at some size would give away any record beyond it.

        The distribution is memoryless, so a draw in the tail starts afresh from where the tail begins.
        """
        uniform = self.uniform(size)
        tail, draws = uniform.numpy() <= TAIL, -uniform.log_().numpy()
        if count := np.count_nonzero(tail):
            draws[tail] = self._exponential(int(count)) - math.log(TAIL)
        return draws

    def __reduce__(self) -> NoReturn:
        raise TypeError("Randomness cannot be copied or sent: two users of one key would share their noise.")
