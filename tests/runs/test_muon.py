import pytest
import torch

from ebmlab.randomness import seeded
from ebmlab.training.muon import Muon


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_kernels_move_as_in_pytorchs_muon_and_the_rest_as_in_adam(has_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    shapes = [(16, 4, 3, 3), (40, 16), (1, 40), (40,)]
    ours = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    theirs = [torch.zeros(len(w), w[0].numel(), requires_grad=True) for w in ours]
    optimisers = [
        Muon(ours, lr=0.1),
        torch.optim.Muon(theirs[:2], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[2:], lr=0.1, betas=(0.9, 0.99)),
    ]
    with seeded(0, "test"):
        for _ in range(4):
            for mine, other in zip(ours, theirs, strict=True):
                other.grad = torch.randn_like(other)
                mine.grad = other.grad.reshape(mine.shape).clone()
            for optimiser in optimisers:
                optimiser.step()
    # PyTorch's iterates in bfloat16.
    for mine, other, error in zip(ours, theirs, (0.03, 0.03, 1e-6, 1e-6), strict=True):
        assert (mine.reshape(other.shape) - other).norm() < error * other.norm()
