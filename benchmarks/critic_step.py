"""One critic step, private and not, beside the usual ways to clip: python -m benchmarks.critic_step

The critic is 784-256-1 and the batch 256, on one thread. Every private step draws the same secret noise.
"""

import sys
import time
import warnings
from collections.abc import Callable
from statistics import median

import torch
from opacus import GradSampleModule
from torch import Tensor
from torch.nn import functional

from benchmarks.results import record
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.measure.dp_gan import standard
from dpvger.measure.dp_gan.network import SLOPE, CriticBatch, Groups
from dpvger.measure.dp_gan.wasserstein import WassersteinCritic
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness

SIZES = (784, 256)
BATCH = 256
PENALTY = 10.0
ROUNDS = 5

Sum = Callable[[CriticBatch], Tensor]


def flat(parts: "tuple[Tensor, ...] | list[Tensor]") -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def score(weights: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
    first, last, bias = weights
    return (functional.leaky_relu(vectors @ first.T + bias, SLOPE) @ last.T).sum()


def paired(batch: CriticBatch) -> tuple[Tensor, Tensor, Tensor]:
    fake = batch.fakes[(batch.coins[:, 0] * len(batch.fakes)).long()]
    return batch.real, fake, torch.lerp(batch.real, fake, batch.coins[:, 1:])


def clipped_sum(gradients: "tuple[Tensor, ...] | list[Tensor]") -> Tensor:
    norms = torch.stack([each.flatten(1).norm(dim=1) for each in gradients]).norm(dim=0)
    return flat([(1 / norms.clamp(min=1)) @ each.flatten(1) for each in gradients])


def with_penalty(random: torch.Generator) -> tuple[dict[str, Sum], dict[str, Sum]]:
    """The sums without clipping, and those with it."""
    critic, groups = WassersteinCritic(SIZES, PENALTY, random), Groups.single(3, 1.0, CPU)
    weights = (*critic.matrices, *critic.biases)

    def by_autograd(batch: CriticBatch) -> Tensor:
        own = tuple(each.detach().requires_grad_() for each in weights)
        real, fake, mix = paired(batch)
        (slope,) = torch.autograd.grad(score(own, mix.requires_grad_()), mix, create_graph=True)
        loss = score(own, fake) - score(own, real) + PENALTY * (slope.norm(dim=1) - 1).square().sum()
        return flat(torch.autograd.grad(loss, own))

    def loss_of_one(own: tuple[Tensor, ...], real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
        slope = torch.func.grad(score, argnums=1)(own, mix)
        return score(own, fake) - score(own, real) + PENALTY * (slope.norm() - 1).square()

    def by_vmap(batch: CriticBatch) -> Tensor:
        return clipped_sum(
            torch.func.vmap(torch.func.grad(loss_of_one), (None, 0, 0, 0))(weights, *paired(batch))
        )

    plain = {"autograd": by_autograd, "outer products": lambda batch: critic.gradient(batch, None)}
    return plain, {"outer products": lambda batch: critic.gradient(batch, groups), "torch.func.vmap": by_vmap}


def with_standard_loss(random: torch.Generator) -> tuple[dict[str, Sum], dict[str, Sum]]:
    critic, groups = standard.StandardCritic(standard.dense(SIZES), random), Groups.single(1, 1.0, CPU)
    hooked = GradSampleModule(standard.dense(SIZES), loss_reduction="sum")
    torch.nn.utils.vector_to_parameters(critic.weights, hooked.parameters())

    def by_hooks(batch: CriticBatch) -> Tensor:
        total = torch.zeros_like(critic.weights)
        for vectors, sign in (batch.real, 1), (batch.fakes, -1):
            functional.softplus(-sign * hooked(vectors)).sum().backward()
            total += clipped_sum([each.grad_sample for each in hooked.parameters()])
            hooked.zero_grad(set_to_none=True)
        return total

    private = {
        "Opacus ghost clipping": lambda batch: critic.gradient(batch, groups),
        "Opacus hooks": by_hooks,
    }
    return {"autograd": lambda batch: critic.gradient(batch, None)}, private


def step_of(total: Sum, batch: CriticBatch, noisy: bool) -> Callable[[], None]:
    """A whole step: the sum, noise if any, and Adam's update."""
    curator = Curator(Randomness.secret())
    mechanism = Mechanism(name="critic", sensitivity=1, noise_multiplier=1, steps=10**9)
    weights = torch.zeros_like(total(batch))
    optimiser = torch.optim.Adam([weights], fused=True)

    def step() -> None:
        exact = total(batch)
        weights.grad = (curator.release(mechanism, exact).float() if noisy else exact) / BATCH
        optimiser.step()

    return step


def milliseconds(step: Callable[[], None]) -> float:
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < 0.2:
        step()
        calls += 1
    return 1000 * spent / calls


def largest_tensor(step: Callable[[], None]) -> float:
    """The most that one operation allocates, in MiB."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    return max(event.self_cpu_memory_usage for event in profile.events()) / 2**20


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook")
    random = torch.Generator().manual_seed(0)
    batch = CriticBatch(*(torch.rand(BATCH, width, generator=random) for width in (SIZES[0], SIZES[0], 2)))
    steps = {}
    for loss, (plain, private) in ("penalty", with_penalty(random)), ("standard", with_standard_loss(random)):
        for group in plain, private:
            first, *others = (total(batch) for total in group.values())
            assert all((each - first).norm() < 0.01 * first.norm() for each in others), "the sums differ"
        for name, total in plain.items():
            steps[loss, name, "no"] = step_of(total, batch, noisy=False)
            steps[loss, name, "noise only"] = step_of(total, batch, noisy=True)
        steps |= {(loss, name, "yes"): step_of(total, batch, noisy=True) for name, total in private.items()}
    rounds = [{key: milliseconds(step) for key, step in steps.items()} for _ in range(ROUNDS)]
    times = {key: median(each[key] for each in rounds) for key in steps}
    sizes = {key: largest_tensor(step) for key, step in steps.items()}
    for key in steps:
        record("critic", ": ".join(key), times[key], sizes[key])
    console.show_table(
        ["loss", "gradient by", "private", "CPU ms", "largest tensor, MiB"],
        [[*key, f"{times[key]:.1f}", f"{sizes[key]:.1f}"] for key in steps],
    )
    ours = times["penalty", "outer products", "yes"]
    against_autograd = ours / times["penalty", "autograd", "no"]
    against_itself = ours / times["penalty", "outer products", "noise only"]
    gain = times["penalty", "torch.func.vmap", "yes"] / ours
    console.show(f"\nPrivate / autograd without privacy: {against_autograd:.2f} (target: at most 1.3)")
    console.show(f"Private / unclipped, with the same noise: {against_itself:.2f} (target: at most 1.3)")
    console.show(f"Private / unclipped, with no noise: {ours / times['penalty', 'outer products', 'no']:.2f}")
    console.show(f"vmap / private: {gain:.0f} (target: at least 50)")
    sys.exit(max(against_autograd, against_itself) > 1.3 or gain < 50)


if __name__ == "__main__":
    main()
