"""Pairwise masks, modulo 2^64, that cancel only in the sum over a whole roster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dpvger.base.files import Array

NEIGHBOURS = 20
CHUNK_WORDS = 1 << 14


@dataclass(frozen=True, repr=False)
class KeyPair:
    """Two raw X25519 keys, both private or both public: the site's own, and one made for a single share."""

    site: bytes
    share: bytes


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def shared_secret(private: bytes, public: bytes) -> bytes:
    """Raises ValueError for a public key that would make the secret known to all."""
    return X25519PrivateKey.from_private_bytes(private).exchange(X25519PublicKey.from_public_bytes(public))


def noise_part(members: int, colluders: int) -> float:
    """The part of the variance that each member adds, so that those who do not collude add all of it."""
    return 1 / max(1, members - colluders)


def neighbours(index: int, members: int, colluders: int) -> list[int]:
    """The members that share a mask with this one: all others, or in a large roster the nearest on a ring.

    The ring stays connected when any `colluders` are taken out (Harary, 1962). That is all that it takes for
    the rest to show nothing but their total.
    """
    reach = min(math.ceil(max(NEIGHBOURS, colluders + 1) / 2), members)
    return sorted({(index + offset) % members for offset in range(-reach, reach + 1)} - {index})


def masked(
    words: Array, own: KeyPair, index: int, members: Sequence[KeyPair], colluders: int, context: bytes
) -> Array:
    """`words` plus a mask for each neighbour. `context` is a digest of all that the members must agree on."""
    streams = []
    for other in neighbours(index, len(members), colluders):
        theirs = members[other]
        secret = shared_secret(own.site, theirs.site) + shared_secret(own.share, theirs.share)
        pair = f"dpvger mask {min(index, other)} {max(index, other)}".encode()
        key = HKDF(SHA256(), 32, context, pair).derive(secret)
        streams.append((Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), index < other))
    result = words.astype("<i8").view("<u8")
    zeros, buffer = bytes(8 * CHUNK_WORDS), bytearray(8 * CHUNK_WORDS + 16)
    for start in range(0, len(result), CHUNK_WORDS):
        chunk = result[start : start + CHUNK_WORDS]
        mask = np.frombuffer(buffer, "<u8", len(chunk))
        for stream, adds in streams:
            stream.update_into(zeros, buffer)
            (np.add if adds else np.subtract)(chunk, mask, out=chunk)
    return result.view("<i8")
