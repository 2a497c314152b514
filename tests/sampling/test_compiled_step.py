import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn

from ebmlab.energies import MnistEnergy
from ebmlab.errors import InputError
from ebmlab.sampling import Langevin, langevin_step

pytestmark = pytest.mark.filterwarnings("error:this energy runs uncompiled")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
SAMPLER = Langevin(4, 0.5, "tied", 0.2, (-1, 1), "compiled", "reflect", "geometric")


@pytest.fixture
def graphs(monkeypatch):
    """Collect the graphs that get captured. They run uncompiled, since generating code takes seconds."""
    captured, compile_ = [], torch.compile

    def backend(graph, _):
        captured.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, mode, **options: compile_(f, backend=backend, **options))
    monkeypatch.setattr(langevin_step, "step_compiler", langevin_step.step_compiler.__wrapped__)
    torch.compiler.reset()
    yield captured
    torch.compiler.reset()


def small_energy():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1), nn.Flatten(0))


def assert_matches_eager(energy, x, sampler=SAMPLER, seed=0):
    samplers = (sampler, replace(sampler, backend="torch"))
    ours, eager = (each(energy, x, torch.Generator().manual_seed(seed)) for each in samplers)
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4)
    assert not ours.requires_grad


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_generated_code_matches_the_eager_path_as_the_weights_change(device, monkeypatch):
    # Most of a cold start is probing the compiler for vector instructions, and precompiling headers.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False, raising=False)
    energy, x = small_energy().to(device), torch.randn(7, 3, device=device)
    for seed in range(3):
        assert_matches_eager(energy, x, seed=seed)
        energy[0].weight.data.mul_(-2)


def test_one_graph_serves_new_weights_step_sizes_lengths_and_grad_modes(graphs):
    for steps, mode in enumerate([torch.enable_grad, torch.no_grad, torch.inference_mode], 2):
        energy = small_energy()
        with mode():
            assert_matches_eager(
                energy, torch.randn(7, 3), replace(SAMPLER, steps=steps, step_size=1 / steps)
            )
    assert len(graphs) == 1
    assert SAMPLER.backend_for(energy, torch.randn(7, 3)) == "compiled"


def test_a_column_of_energies_compiles_and_another_shape_is_refused(graphs):
    assert_matches_eager(small_energy()[:-1], torch.randn(7, 3))
    assert len(graphs) == 1
    with pytest.raises(InputError, match=r"\(7, 5\)"):
        SAMPLER(small_energy()[:2], torch.randn(7, 3))


def test_a_hook_added_after_compiling_is_not_missed(graphs):
    energy, x = small_energy(), torch.randn(7, 3)
    SAMPLER(energy, x)
    energy[0].register_forward_hook(lambda _, __, output: -output)
    assert_matches_eager(energy, x)


def test_an_energy_that_does_not_compile_runs_eagerly_with_one_warning(graphs):
    def energy(x):
        return x.square().sum(1) if x.sum() > 0 else x.sum(1)

    with pytest.warns(RuntimeWarning, match="uncompiled") as caught:
        assert_matches_eager(energy, torch.randn(7, 3))
    assert sum("uncompiled" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("backend", ["auto", "torch", "compiled"])
def test_the_chain_never_reads_a_value_on_the_host(graphs, backend):
    # A meta tensor has no values, so any such read raises.
    energy, x = small_energy().to("meta"), torch.empty(7, 3, device="meta")
    assert replace(SAMPLER, backend=backend)(energy, x).shape == x.shape
    with pytest.raises(RuntimeError, match="meta"):
        replace(SAMPLER, backend=backend)(lambda x: energy(x) * bool(x.sum() > 0), x)


@needs_gpu
@pytest.mark.parametrize("backend", ["auto", "compiled"])
def test_the_chain_never_waits_for_a_gpu(backend):
    energy, x = MnistEnergy().cuda(), torch.zeros(16, 1, 28, 28, device="cuda")
    sampler = replace(SAMPLER, backend=backend)
    sampler(energy, x)  # compiling and recording do wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = sampler(energy, x, torch.Generator())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert samples.isfinite().all()
