"""Masks on words that wrap: pairwise ones that cancel only in a sum, and pads that only one key takes off."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dpvger.base.files import Array

NEIGHBOURS = 20
CHUNK_WORDS = 1 << 14

Mask = tuple[bytes, bool]
"""An AES key, and whether its stream is added or subtracted."""


@dataclass(frozen=True, repr=False)
class KeyPair:
    """Two X25519 keys, both private or both public: the site's own, and one made for a single share."""

    site: str
    share: str


def public_of(private: str) -> str:
    return X25519PrivateKey.from_private_bytes(bytes.fromhex(private)).public_key().public_bytes_raw().hex()


def shared_secrets(private: str, *public: str) -> list[bytes]:
    """Raises ValueError for a public key that would make the secret known to all."""
    own = X25519PrivateKey.from_private_bytes(bytes.fromhex(private))
    return [own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(each))) for each in public]


def derived(secret: bytes, use: str, context: str = "", size: int = 32) -> bytes:
    """`context` is a digest."""
    return HKDF(SHA256(), size, bytes.fromhex(context), f"dpvger {use}".encode()).derive(secret)


def noise_part(members: int, colluders: int, losses: int = 0) -> float:
    """The part of the variance that each member adds, so that the honest survivors add all of it.

    Where two groups of survivors can have no honest member in common but one, that one could answer for both
    after a restore. Of a part p, that leaves at least (1 + p) / (3 - p) of the variance, and half must stay.
    """
    part = 1 / max(1, members - colluders - losses)
    return max(part, 1 / 3) if members <= 2 * losses + colluders + 1 else part


def neighbours(index: int, members: int, absent: int) -> list[int]:
    """The members that share a mask with this one: all others, or in a large roster the nearest on a ring.

    The ring stays connected when any `absent` members, who collude or are lost, are taken out (Harary, 1962).
    That is all that it takes for the rest to show nothing but their total.
    """
    reach = min(math.ceil(max(NEIGHBOURS, absent + 1) / 2), members)
    return sorted({(index + offset) % members for offset in range(-reach, reach + 1)} - {index})


def pair_keys(
    own: KeyPair, index: int, others: dict[int, KeyPair], context: str, crossed: bool = True
) -> dict[int, tuple[bytes, bytes]]:
    """For each of the `others`, a key for each pass. `context` is a digest of all that they must agree on.

    The crossed secrets pair each nonce with the other site's key. So whoever has stolen this site's key, and
    has made up the others' nonces, still lacks one secret.
    """
    public = [key for each in others.values() for key in (each.site, each.share)]
    by_site, by_share, keys = shared_secrets(own.site, *public), shared_secrets(own.share, *public), {}
    for at, other in enumerate(others):
        secrets, across = [by_site[2 * at], by_share[2 * at + 1]], [by_share[2 * at], by_site[2 * at + 1]]
        secrets += across[:: 1 if index < other else -1] if crossed else []
        both = derived(b"".join(secrets), f"mask {min(index, other)} {max(index, other)}", context, 64)
        keys[other] = both[:32], both[32:]
    return keys


def new_pad(recipient: str) -> tuple[str, bytes]:
    """A public nonce, and a pad's key. Once the key is let go, only the recipient can derive it."""
    private = os.urandom(32).hex()
    return public_of(private), pad_key(private, recipient)


def pad_key(private: str, public: str) -> bytes:
    return derived(shared_secrets(private, public)[0], "pad")


def masked(words: Array, masks: Iterable[Mask]) -> Array:
    """`words` are little-endian integers."""
    streams = [(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), adds) for key, adds in masks]
    result, size = words.copy(), words[:CHUNK_WORDS].nbytes
    zeros, buffer = bytes(size), bytearray(size + 16)
    for start in range(0, len(result), CHUNK_WORDS):
        chunk = result[start : start + CHUNK_WORDS]
        mask = np.frombuffer(buffer, words.dtype, len(chunk))
        for stream, adds in streams:
            stream.update_into(zeros, buffer)
            (np.add if adds else np.subtract)(chunk, mask, out=chunk)
    return result
