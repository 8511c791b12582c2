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
        words = np.frombuffer(self._stream.update(bytes(8 * size)), dtype=np.uint64) >> np.uint64(11)
        return torch.from_numpy(words.view(np.int64)).double().add_(1).mul_(2.0**-53)

    def normal(self, size: int) -> Tensor:
        """Float64 standard normal draws by the Box-Muller transform, on the CPU."""
        pairs = (size + 1) // 2
        radius = self._exponential(pairs).mul_(2).sqrt_()
        angle = self.uniform(pairs).mul_(2 * math.pi)
        return torch.cat([radius * angle.cos(), radius * angle.sin()])[:size]

    def _exponential(self, size: int) -> Tensor:
        """Draws with no upper end: noise that stopped at some size would give away any record beyond it.

        The distribution is memoryless, so a draw in the tail starts afresh from where the tail begins.
        """
        draws = self.uniform(size)
        if not size or draws.min() > TAIL:
            return draws.log_().neg_()
        tail = draws <= TAIL
        draws.log_().neg_()
        draws[tail] = self._exponential(int(tail.sum())) - math.log(TAIL)
        return draws

    def __reduce__(self) -> NoReturn:
        raise TypeError("Randomness cannot be copied or sent: two users of one key would share their noise.")
