"""The paths of `make gpu-check`, on a stand-in for a GPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import gpu
from dpvger.base.devices import CPU
from dpvger.encoders import base
from tests.support.cuda import GPU, stand_in


@pytest.fixture
def rules():
    with stand_in() as rules:
        yield rules


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return gpu.Inputs(tmp_path_factory.mktemp("gpu"), large=False)


@pytest.mark.parametrize("name", gpu.PATHS)
def test_a_path_keeps_the_rules_of_cuda_and_agrees_with_the_cpu(inputs, name):
    run, allowed = gpu.PATHS[name]
    expected = run(inputs, CPU)
    with stand_in() as rules:
        found = run(inputs, torch.device("cuda"))
    assert gpu.distance(found, expected) <= allowed
    assert rules.calls > 2, "it left the GPU idle"


def gradient_of(tensor):
    tensor.requires_grad_().square().sum().backward()
    return tensor.grad


MISTAKES = {
    "a sum": (lambda on, off: on + off, "same device"),
    "a sum in place": (lambda on, off: off.sum().add_(on.sum()), "same device"),
    "a sum in place, by its sign": (lambda on, off: off.sum().__iadd__(on.sum()), "same device"),
    "a number from the GPU": (lambda on, off: off * on.sum(), "same device"),
    "a stack": (lambda on, off: torch.stack([on.sum(), off.sum()]), "same device"),
    "a keyword": (lambda on, off: torch.add(on, other=off), "same device"),
    "a view": (lambda on, off: on.data.T[0] + off[0], "same device"),
    "a copy": (lambda on, off: copy.deepcopy(on) + off, "same device"),
    "a change of type": (lambda on, off: on.to(torch.float64) + off, "same device"),
    "a new tensor": (lambda on, off: on.new_zeros(2) + off, "same device"),
    "a gradient": (lambda on, off: gradient_of(on) + off, "same device"),
    "a module left behind": (lambda on, off: nn.Linear(2, 2)(on), "same device"),
    "an input left behind": (lambda on, off: nn.Linear(2, 2).to(GPU)(off), "same device"),
    "rows by index_select": (lambda on, off: on.index_select(0, off[0].long()), "same device"),
    "values for a mask": (lambda on, off: on.__setitem__(on > 0, off.flatten()), "same device"),
    "an index": (lambda on, off: off[on[0].long()], "indices"),
    "the CPU's generator": (
        lambda on, off: torch.rand(2, generator=torch.Generator(), device=GPU),
        "generator",
    ),
    "the GPU's generator": (lambda on, off: torch.rand(2, generator=torch.Generator(GPU)), "generator"),
    "a draw in place": (lambda on, off: on.normal_(generator=torch.Generator()), "generator"),
    "numpy()": (lambda on, off: on.numpy(), "to numpy"),
    "a function of NumPy": (lambda on, off: np.log(on), "to numpy"),
    "an array's slice": (lambda on, off: np.ones((2, 2)).__setitem__(slice(2), on), "to numpy"),
    "whole numbers": (lambda on, off: on.long() @ on.long(), "whole numbers"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_stand_in_refuses_a_mistake(rules, name):
    mistake, words = MISTAKES[name]
    with pytest.raises((RuntimeError, TypeError), match=words):
        mistake(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


def test_the_stand_in_allows_what_cuda_allows(rules):
    off = torch.ones(2, 2)
    on = off.to("cuda")
    on[0], off[1] = 2 * off[0], 3 * on[1]
    found = (on * off.sum())[torch.tensor([1, 0])]
    assert (found.device, off.device, found.cpu().numpy().tolist()) == (GPU, CPU, [[8, 8], [16, 16]])
    assert (
        len(
            {
                torch.rand(1, generator=torch.Generator(it).manual_seed(0), device=it).item()
                for it in (CPU, GPU)
            }
        )
        == 2
    )


@pytest.mark.parametrize(
    ("moved", "verdict"),
    [
        (lambda rows, device: rows.to(device), "ok"),
        (lambda rows, device: rows.to(device) * (1 if device == CPU else 1.01), "OVER 0.002"),
        (lambda rows, device: rows.to(device) * (1 if device == CPU else np.nan), "OVER 0.002"),
        (lambda rows, device: rows.to(device) + torch.zeros_like(rows), "FAILED"),
    ],
)
def test_the_command_fails_for_a_wrong_result_or_an_error(rules, monkeypatch, capsys, moved, verdict):
    chunks_of = base.chunks_of
    monkeypatch.setattr(
        base,
        "chunks_of",
        lambda values, device: ((at, moved(rows, device)) for at, rows in chunks_of(values, CPU)),
    )
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A stand-in")
    if verdict == "ok":
        gpu.main("encoding: pixels", large=False)
    else:
        with pytest.raises(SystemExit, match="Failed: encoding: pixels"):
            gpu.main("encoding: pixels", large=False)
    assert f"| {verdict} |" in capsys.readouterr().out


def test_the_command_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"No GPU: .* nothing was checked"):
        gpu.main()
