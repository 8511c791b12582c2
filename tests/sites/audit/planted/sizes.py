"""Bugs that show only at some sizes."""

from dataclasses import replace

import numpy as np
import torch

from dpvger.base import devices
from dpvger.encoders.base import Encoder
from dpvger.measure import batch as fitting
from dpvger.measure import gaussian
from dpvger.measure.dp_gan.standard import StandardCritic
from dpvger.privacy import curator
from dpvger.studies import records
from dpvger.studies.records import Records
from tests.sites.audit.planted.tools import Middleman, wrap, wrap_everywhere


def chunks_cut_by(patch, cut):
    """Small chunks keep the tests quick. The audit must find their size by itself."""
    patch.setattr(gaussian, "_chunks", lambda vectors: cut(vectors, 300))


def chunks_that_overlap(patch):
    chunks_cut_by(patch, lambda rows, n: [rows[at : at + n + 1] for at in range(0, len(rows), n)])


def last_chunk_dropped(patch):
    chunks_cut_by(patch, lambda rows, n: rows.split(n)[: max(len(rows) // n, 1)])


def lone_last_row_repeated(patch):
    chunks_cut_by(
        patch, lambda rows, n: [*rows.split(n), rows[-1:]][: None if len(rows) % n == 1 < len(rows) else -1]
    )


def only_the_first_chunk_clipped(patch):
    def residuals(ball, vectors):
        first, *rest = (chunk - ball.centre for chunk in vectors.split(2000))
        return [curator.clip_rows(first, ball.clip), *rest]

    patch.setattr(gaussian.Ball, "residuals", residuals)


def large_batch_cut_short(patch):
    chunks_cut_by(patch, lambda rows, n: [rows[:10_000]])


def small_cohort_suppressed(patch):
    chunks_cut_by(patch, lambda rows, n: [rows[: 0 if len(rows) < 77 else None]])


def sums_in_float32(patch):
    class Rounded(Middleman):
        def release(self, mechanism, exact):
            return self.curator.release(mechanism, exact.float().double())

    Rounded.plant(patch)


def clipped_before_centring(patch):
    patch.setattr(
        gaussian.Ball, "residuals", lambda ball, rows: [curator.clip_rows(rows, ball.clip) - ball.centre]
    )


def clipped_only_well_over_the_bound(patch):
    def clip_rows(clip, rows, bound):
        return torch.where(rows.norm(dim=1, keepdim=True) < 2 * bound, rows.double(), clip(rows, bound))

    wrap_everywhere(patch, curator, "clip_rows", clip_rows)


def sample_cut_to_a_batch(patch):
    class Cutting(Middleman):
        def sample(self, mechanism, size):
            return self.curator.sample(mechanism, size)[:100]

    Cutting.plant(patch)


def critics_later_chunks_unclipped(patch):
    def gradient(honest, critic, batch, groups):
        first, rest = (replace(batch, real=part) for part in batch.real.tensor_split([200]))
        return honest(critic, first, groups) + honest(critic, replace(rest, fakes=batch.fakes[:0]), None)

    wrap(patch, StandardCritic, "gradient", gradient)


def half_precision_allowed(patch):
    wrap_everywhere(patch, devices, "full_precision", lambda honest, device: torch.enable_grad())


def encoder_repeats_a_row_at_its_edge(patch):
    def encode(honest, self, values, device):
        vectors = torch.cat(
            [honest(self, values[at : at + 500], device) for at in range(0, len(values) or 1, 500)]
        )
        if len(values) == 501:
            vectors[-1] = vectors[-2]
        return vectors

    wrap(patch, Encoder, "encode", encode)


def depths_joined_unscaled(patch):
    def joined(honest, schema, parts):
        return replace(honest(schema, parts), values=np.concatenate([part.values for part in parts]))

    wrap_everywhere(patch, records, "joined", joined)


def header_moved_by_a_large_batch(patch):
    def fit_batch(honest, job, *rest):
        plan = job.plan.model_copy(update={"round": 1 + (len(job.records) > 5000)})
        return honest(replace(job, plan=plan), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


def patients_told_apart_chunk_by_chunk(patch):
    def first_per_id(first, self):
        parts = [first(self.take(slice(at, at + 4096))) for at in range(0, len(self), 4096)]
        return records.joined(None, parts) if len(parts) > 1 else first(self)

    wrap(patch, Records, "first_per_id", first_per_id)
