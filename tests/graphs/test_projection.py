import pytest
import torch

from ebmlab.bounds import energies


@pytest.mark.parametrize("shape", [(16, 9), (2, 30), (64, 2)])
def test_singular_values_are_clipped_as_by_an_svd(gpu, shape, monkeypatch):
    left, values, right = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    near = 1.4 + torch.logspace(-8, -1, len(values)) * (-1) ** torch.arange(len(values))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for singular in (values, near, values * 0, values.clamp(max=1.4), 10 * values):
        found = energies.clip_singular_values((left * singular @ right).float().to(gpu.device), 1.4)
        expected = left * singular.clamp(max=1.4) @ right
        torch.testing.assert_close(found.cpu(), expected.float(), rtol=0, atol=2e-6)
    assert (gpu.records, gpu.replays) == (1, 4)
