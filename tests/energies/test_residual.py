import copy

import pytest
import torch
from torch import nn

from ebmlab.diversity import capture_features
from ebmlab.energies import ResidualEnergy, average_into, nudge_weights, spectrally_normalise
from ebmlab.errors import InputError
from ebmlab.experiments import Generation
from ebmlab.losses import ContrastiveDivergence
from ebmlab.randomness import seeded, stream
from ebmlab.runs.execute import execute
from ebmlab.sampling import Langevin, Mala

SHAPE = (2, 7, 10)
RESNET = ("energy=resnet", "energy.width=2", "energy.spectral_norm=true", "experiment.steps=4")
RESNET += ("experiment.weight_averaging=0.5", "experiment.select=last", "evaluation.steps=2")


def make(shape=SHAPE, width=3, **options):
    with seeded(0, "test"):
        return ResidualEnergy(shape, width, **options)


def images(count, shape=SHAPE, step=0):
    return torch.rand(count, *shape, generator=stream(0, "test", step)) * 2 - 1


def true_norms(energy, shape=SHAPE):
    """Compute each layer's exact operator norm, from the matrix of its responses to single pixels."""
    inputs = {}
    for layer in (energy := copy.deepcopy(energy)).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_pre_hook(lambda layer, x: inputs.update({layer: x[0][0]}))
    with torch.no_grad():
        energy(images(1, shape))
        matrices = [
            (layer(torch.eye(x.numel()).view(-1, *x.shape)) - layer(0 * x[None])).flatten(1)
            for layer, x in [*inputs.items()]
        ]
    return [torch.linalg.matrix_norm(matrix, 2).item() for matrix in matrices]


def trained(steps, meanwhile=lambda energy: None):
    """Train an energy in a plain loop, and return it with its moving average."""
    energy = make(spectral_norm=True)
    average, optimiser = copy.deepcopy(energy).eval(), torch.optim.Adam(energy.parameters(), 3e-3)
    for step in range(steps):
        meanwhile(energy)
        optimiser.zero_grad()
        noise = images(4, step=step)
        ContrastiveDivergence()(energy.train()(noise / 9 + 0.5), energy(noise)).backward()
        optimiser.step()
        average_into(average, energy, 0.9)
    return energy.eval(), average


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 3), (1, 28, 28), (3, 33, 5), (1, 1, 70)])
@pytest.mark.parametrize("norm", [False, True])
def test_any_image_gets_its_own_energy_and_features_and_every_pixel_counts(shape, norm):
    energy, x = make(shape, 2, blocks=2, spectral_norm=norm), images(3, shape).requires_grad_()
    with capture_features(energy) as features:
        values = energy(x)
    assert (values.shape, features[0].shape) == ((3,), (3, 8))
    torch.testing.assert_close(energy(x[1:2]), values[1:2])
    assert torch.autograd.grad(values.sum(), x)[0].all()


@pytest.mark.parametrize(("shape", "norm"), [(SHAPE, True), (SHAPE, 2.5), ((3, 1, 2), True)])
def test_each_layer_has_the_norm_as_an_operator(shape, norm):
    norms = true_norms(make(shape, spectral_norm=norm), shape)
    assert norms == pytest.approx([float(norm)] * 10, rel=0.02)


def test_the_norm_holds_through_training_for_the_weights_and_for_their_average():
    energy, average = trained(40)
    assert true_norms(energy) == pytest.approx([1] * 10, abs=0.05)
    assert true_norms(average) == pytest.approx([1] * 10, abs=0.02)


def test_sampling_in_either_mode_changes_no_bit_of_training():
    def sample(energy):
        for mode, sampler in ((True, Langevin(3, 1.0, 0.1)), (False, Mala(2, 0.1))):
            sampler(energy.train(mode), images(2))

    for quiet, busy in zip(trained(3), trained(3, sample), strict=True):
        torch.testing.assert_close(quiet.state_dict(), busy.state_dict(), rtol=0, atol=0)


def test_after_a_change_of_the_weights_every_call_sees_one_energy():
    energy, x = make(spectral_norm=True), images(2)
    energy.load_state_dict(dict(trained(9)[0].named_parameters()), strict=False)
    reloaded = make(spectral_norm=True)
    first = energy(x)
    reloaded.load_state_dict(energy.state_dict())
    assert all(
        torch.equal(first, other(x)) for other in (energy, energy, reloaded, copy.deepcopy(energy).eval())
    )


def test_a_placebo_differs_only_by_rounding():
    energy = trained(5)[0]
    nudge_weights(placebo := copy.deepcopy(energy))
    torch.testing.assert_close(placebo.train()(images(4)), energy.train()(images(4)), rtol=0, atol=1e-6)


def test_what_cannot_work_is_refused():
    for options in ({"width": 0}, {"blocks": 0}, {"spectral_norm": -1}, {"input_shape": (2,)}):
        with pytest.raises(InputError, match=next(iter(options))):
            ResidualEnergy(**options)
    with pytest.raises(InputError, match="choose one of the two"):
        spectrally_normalise(make(spectral_norm=True))


@pytest.mark.slow
def test_a_run_resumes_and_pairs_to_the_bit_and_is_used_again(
    plan, command, hook, every_step_saved, assert_same_result
):
    whole, cut = (plan(*RESNET, hook.option, f"runs_dir={name}") for name in ("whole", "cut"))
    execute(whole)
    hook.actions[2] = lambda: 1 / 0
    assert [execute(cut).status for _ in range(2)] == ["failed", "finished"]
    assert_same_result(whole, cut)

    paired, pushed = plan(*RESNET, "beta=1e-30", "experiment.log_every=1"), plan(*RESNET, "beta=1e-4")
    assert execute(paired).metrics["gradient_ratio"] < 1e-12 < execute(pushed).metrics["gradient_ratio"]
    energies = [Generation.load_from_checkpoint(run.folder.model).energy for run in (whole, paired, pushed)]
    first, same, other = (energy(images(2, (1, 28, 28))) for energy in energies)
    assert (torch.equal(first, same), torch.equal(first, other)) == (True, False)
    assert true_norms(energies[0], (1, 28, 28)) == pytest.approx([1] * 10, abs=0.02)
    assert command(f"sample {whole.folder.path}").code == 0
