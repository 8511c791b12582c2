"""Whether masks hide a share: what they are made from, who shares one, and what masked words look like."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow
from scipy.stats import poisson

from dpvger.audit.finding import LEVEL, Finding
from dpvger.audit.noise import is_binomial
from dpvger.base.files import Array
from dpvger.privacy import masks
from dpvger.privacy.masks import KeyPair, public_key

SUBJECT = "secure sum"
ROSTERS = ((3, 1), (6, 4), (24, 1), (30, 19), (30, 20), (40, 25))
"""Members, and how many of them collude."""

NEAR = 1 << 24  # Two words under one mask are as close as their noise, which is under 2^21 steps.


def check_mask_keys() -> Finding:
    for members, colluders in ROSTERS:
        if fault := _fault(members, colluders):
            return Finding("mask keys", SUBJECT, False, f"{fault} ({members} members, {colluders} colluders)")
    evidence = f"in {len(ROSTERS)} rosters, masks need both secret keys, and no colluders can part the others"
    return Finding("mask keys", SUBJECT, True, evidence)


def _fault(size: int, colluders: int) -> str | None:
    """Changes one thing at a time that the first member's mask must follow."""
    own = KeyPair(os.urandom(32), os.urandom(32))
    members = [_public(own), *(_stranger() for _ in range(size - 1))]

    def mask(own: KeyPair = own, members: Sequence[KeyPair] = members, context: bytes = bytes(32)) -> bytes:
        return masks.masked(np.zeros(2, np.int64), own, 0, members, colluders, context).tobytes()

    usual = mask()
    changes = {
        "the site's secret key": mask(replace(own, site=os.urandom(32))),
        "the share's secret key": mask(replace(own, share=os.urandom(32))),
        "the roster": mask(context=bytes(31) + b"1"),
    }
    for what, changed in changes.items():
        if changed == usual:
            return f"a mask does not depend on {what}"
    graph = [masks.neighbours(index, size, colluders) for index in range(size)]
    if any(mask(members=[*members[:at], _stranger(), *members[at + 1 :]]) == usual for at in graph[0]):
        return "a mask leaves out a neighbour"
    cut = min((_paths(graph, end) for end in range(1, size) if end not in graph[0]), default=size)
    return f"{cut} colluders can part the others into two sums" if cut <= colluders else None


def _public(own: KeyPair) -> KeyPair:
    return KeyPair(public_key(own.site), public_key(own.share))


def _stranger() -> KeyPair:
    return _public(KeyPair(os.urandom(32), os.urandom(32)))


def _paths(graph: Sequence[Sequence[int]], end: int) -> int:
    """How many paths from the first member to `end` share no member. It takes as many to part the two."""
    size = len(graph)
    capacities = np.eye(2 * size, k=size, dtype=np.int32)  # From each member's way in to its way out.
    for index, others in enumerate(graph):
        capacities[size + index, others] = 1
    return int(maximum_flow(csr_array(capacities), size, end).flow_value)


def check_uniform(shares: Sequence[Array]) -> Finding:
    """Of rosters with three members or more: then no share, and no two together, may show anything."""
    views = {"a masked share": list(shares), "two shares together": list[Array]()}
    for first, second in combinations(shares, 2):
        first, second = first[: len(second)], second[: len(first)]
        views["two shares together"] += [first - second, first + second]
    level = LEVEL / 2 / 64 / sum(map(len, views.values()))
    for what, listed in views.items():
        for words in listed:
            # A small number's high bits are all alike, whatever its sign.
            changes = words.view(np.uint64) ^ (words.view(np.uint64) >> np.uint64(1))
            ones = np.unpackbits(changes.view(np.uint8)).reshape(-1, 64).sum(0)
            if not all(is_binomial(int(found), len(words), 0.5, level) for found in (ones.min(), ones.max())):
                return Finding("masks", SUBJECT, False, f"the bits of {what} are not uniform", LEVEL)
    sizes = np.sort(np.abs(np.concatenate(shares)))
    found, expected = int((np.diff(sizes) < NEAR).sum()), len(sizes) ** 2 * NEAR / 2**63
    most = next(count for count in range(len(sizes)) if poisson.sf(count, expected) < LEVEL / 2)
    evidence = f"{found} of {len(sizes)} words lie as near another as under one mask; limit {most}"
    return Finding("masks", SUBJECT, found <= most, evidence, LEVEL)
