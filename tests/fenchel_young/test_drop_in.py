"""Tests sparsemax, entmax and their losses against the entmax package, PyTorch and finite differences."""

import math
from functools import partial

import entmax
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

from ebmlab import fenchel_young as fy
from ebmlab.errors import InputError

ALPHAS = [1, 1.02, 1.25, 1.5, 2, 3]
PEERS = {1: partial(torch.softmax, dim=-1), 1.5: entmax.entmax15, 2: entmax.sparsemax}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_agree(found, expected, leaves, tolerance=1e-9, gradient_tolerance=None):
    """Check that two results agree in value, and in their gradients with respect to `leaves`."""
    gradient_tolerance = gradient_tolerance or tolerance
    weights = torch.randn_like(found)
    torch.testing.assert_close(found, expected.to(found), atol=tolerance, rtol=tolerance)
    gradients = [torch.autograd.grad(values, leaves, weights.to(values)) for values in (found, expected)]
    torch.testing.assert_close(*gradients, atol=gradient_tolerance, rtol=gradient_tolerance)


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(9, 1), (3, 4, 7), (3, 400), (16, 2100)], ids=str)
def test_the_mapping_matches_the_entmax_package(alpha, dtype, shape):
    """Between them, these shapes reach every solver."""
    scales = torch.logspace(-2, 1, shape[-2])[:, None]
    scores = (scales * torch.randn(shape, dtype=dtype) + 3).requires_grad_()
    expected = PEERS.get(alpha, entmax.EntmaxBisect(alpha, n_iter=60))(scores.double())
    tolerances = (2e-6, 1e-3) if dtype == torch.float32 else (1e-10, 1e-7)
    assert_agree(fy.Entmax(alpha)(scores), expected, scores, *tolerances)


@pytest.mark.parametrize("alpha", [1.5, 2, 2.5])
def test_a_batch_solved_in_blocks_equals_its_rows(alpha, monkeypatch):
    monkeypatch.setattr("ebmlab.fenchel_young.thresholds.CACHED_ENTRIES", 300)
    scores = normal(50, 40, 3)
    rows = torch.stack([fy.entmax(row.T, alpha).T for row in scores])
    p = fy.entmax(scores, alpha, dim=1)
    assert_agree(p, rows, scores)
    assert p.is_contiguous()


@pytest.mark.parametrize("alpha", [1.0001, 4, 8])
def test_an_extreme_alpha_finds_the_p_that_made_the_scores(alpha):
    """The entmax package is no oracle here, because its bisection is inexact for a large α."""
    p = torch.tensor([[0.7, 0.29, 0.01, 0], [0.25] * 4], dtype=torch.float64)
    shift = 1 if alpha < 2 else 0  # This keeps the scores small enough for float32.
    scores = ((p ** (alpha - 1) - shift) / (alpha - 1)).masked_fill(p == 0, -1e5).float()
    found = fy.entmax(scores.requires_grad_(), alpha)
    torch.testing.assert_close(found, p.float(), atol=1e-5, rtol=0)
    assert torch.autograd.grad(found[0, 0], scores)[0].isfinite().all()


@pytest.mark.parametrize("alpha", [1, 1.25, 1.5, 2, 3])
def test_first_and_second_derivatives(alpha):
    scores = normal(3, 4)
    classes = torch.tensor([0, -100, 3])
    y = normal(3, 4)
    loss = fy.EntmaxLoss(alpha, reduction="none")
    for function, inputs in [
        (fy.Entmax(alpha), scores),
        (lambda s: loss(s, classes), scores),
        (lambda s, y: loss(s, y.softmax(-1)), (scores, y)),
    ]:
        assert gradcheck(function, inputs, fast_mode=True)
        assert gradgradcheck(function, inputs, fast_mode=True)


def test_each_head_learns_its_own_alpha():
    scores = normal(2, 4, 6, 3)
    alphas = torch.tensor([1.1, 1.5, 2, 2.7]).double().view(4, 1, 1)
    layer = fy.Entmax(torch.nn.Parameter(alphas), dim=2)
    expected = entmax.entmax_bisect(scores, layer.alpha, dim=2, n_iter=60)
    assert_agree(layer(scores), expected, (scores, *layer.parameters()), 1e-7)


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("size", [6, 400, 11_000])
def test_masked_classes_are_as_if_absent_and_a_nan_is_not_hidden(alpha, size):
    scores = normal(3, size)
    mask = (torch.arange(size) % 2 == 0) & torch.tensor([[True], [True], [False]])
    p = fy.entmax(scores, alpha, mask=mask)
    assert not p[~mask].any()
    assert not torch.autograd.grad(p.log().sum(), scores, retain_graph=True)[0][~mask].any()
    assert_agree(p[:2, ::2], fy.entmax(scores[:2, ::2], alpha), scores)
    scores.data[0, 0] = math.nan
    assert fy.entmax(scores, alpha).isnan().any(-1).tolist() == [True, False, False]
    assert fy.EntmaxLoss(alpha)(scores, torch.tensor([1, 1, 1])).isnan()


@pytest.mark.parametrize("alpha", ALPHAS[1:])
def test_the_loss_matches_the_entmax_package_and_the_general_loss(alpha):
    scores = normal(12, 7)
    classes = torch.randint(7, (12,))
    loss = fy.SparsemaxLoss(reduction="none") if alpha == 2 else fy.EntmaxLoss(alpha, reduction="none")
    assert_agree(loss(scores, classes), entmax.entmax_bisect_loss(scores, classes, alpha, 60), scores, 1e-7)
    y = fy.sparsemax(normal(12, 7)).detach()
    argmax = fy.Argmax(fy.Bilinear(), fy.Tsallis(alpha, 0.5))
    general = fy.FenchelYoungLoss()(argmax, scores, y)
    assert_agree(fy.ClassificationLoss(argmax, reduction="none")(scores, y), general, scores)
    assert loss(scores, fy.entmax(scores, alpha)).abs().max() < 1e-12


@pytest.mark.parametrize("omega", [fy.Tsallis(1), fy.Shannon(fy.Simplex())], ids=repr)
@pytest.mark.parametrize("shape", [(5,), (6, 5), (3, 5, 2, 4)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, torch.tensor([1, 2, 0.5, 0, 3]).double()], ids=["", "weighted"])
def test_with_entropy_it_is_cross_entropy(omega, shape, reduction, weight):
    scores = normal(*shape)
    axis = 1 if len(shape) > 1 else 0
    classes = torch.randn(shape).argmax(axis)
    y = torch.randn(shape).double().softmax(axis)
    classes.view(-1)[0] = 2 if axis else 1
    for target, options in [
        (classes, {"ignore_index": 2}),
        (classes, {"ignore_index": 2, "label_smoothing": 0.2}),
        (y, {"label_smoothing": 0.1}),
    ]:
        options |= {"reduction": reduction, "weight": weight}
        found = fy.ClassificationLoss(omega, **options)(scores, target)
        expected = functional.cross_entropy(scores, target, **options)
        if "label_smoothing" in options:  # Ours is lower by the target's entropy, a constant.
            expected = expected + (found - expected).detach()
        assert_agree(found, expected, scores)
    divergence = functional.kl_div(scores.log_softmax(axis), y, reduction="sum")
    assert_agree(fy.ClassificationLoss(omega, reduction="sum")(scores, y), divergence, scores)


def test_on_the_box_it_is_binary_cross_entropy():
    scores = normal(4, 3, 2)
    labels = torch.randint(2, (4, 3, 2))
    known = torch.rand(4, 3, 2) > 0.4
    found = fy.ClassificationLoss(fy.Shannon(), reduction="sum")(scores, labels, known)
    each = functional.binary_cross_entropy_with_logits(scores, labels.double(), reduction="none")
    assert_agree(found, each[known].sum(), scores)


@pytest.mark.parametrize("omega", [fy.Tsallis(), fy.Gini(fy.Simplex())], ids=repr)
@pytest.mark.parametrize("dense", [False, True])
def test_masks_of_positions_and_of_classes(omega, dense):
    loss = fy.ClassificationLoss(omega, label_smoothing=0.1 if dense else 0.0)
    scores = normal(2, 5, 3)
    classes = torch.randint(3, (2, 3))
    kept = torch.tensor([[True, True, False], [True, False, False]])
    target = functional.one_hot(classes, 5).movedim(-1, 1) if dense else classes
    padded = target.where(kept[:, None] if dense else kept, 99)
    assert_agree(loss(scores, padded, kept), loss(scores.movedim(1, -1)[kept], classes[kept]), scores)
    allowed = (torch.arange(5) < 3).view(1, 5, 1)
    assert_agree(loss(scores, target, allowed), loss(scores[:, :3], classes), scores)
    assert_agree(loss(scores.where(allowed, -math.inf), target), loss(scores[:, :3], classes), scores)
    assert loss(scores, target, ~allowed) == math.inf
    assert_agree(loss(scores, padded, torch.zeros_like(kept)), 0 * scores.sum(), scores)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_autocast_give_the_result_in_float32(dtype):
    layer = torch.nn.Linear(3, 6)
    x = 30 * torch.randn(8, 3)
    classes = torch.randint(6, (8,))
    spen = fy.Argmax(fy.Spen(True), fy.Tsallis())
    prior = (torch.randn(2, 6), torch.randn(2), torch.randn(2))
    soft = torch.randn(8, 6).softmax(-1).to(dtype)
    for loss in [
        lambda s: fy.EntmaxLoss()(s, classes),
        lambda s: fy.SparsemaxLoss()(s, soft),
        lambda s: fy.ClassificationLoss(spen)((s, *prior), classes),
        lambda s: spen((s / 32, *prior)).square().sum(),
    ]:
        with torch.autocast("cpu", dtype):
            scores = layer(x)
            found = loss(scores)
            assert found.dtype == torch.float32
        assert_agree(found, loss(scores.float()), scores, 1e-6, 1e-2)
    assert fy.sparsemax(scores).equal(fy.sparsemax(scores.float()).to(dtype))


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("alpha", [1.25, 1.5, 2])
def test_tsallis_matches_its_plain_formula_with_a_pairwise_coupling(rank, alpha):
    formula = fy.Omega(lambda p: (p.abs().pow(alpha).sum(-1) - 1) / (alpha * (alpha - 1)), fy.Simplex())
    v = normal(6, 5), normal(6, 5, rank)
    v[0].data[0, 0] = -math.inf
    ours, plain = (fy.Argmax(fy.Pairwise(), omega) for omega in (fy.Tsallis(alpha), formula))
    assert_agree(ours(v), plain(v), v, 1e-6)
    assert_agree(
        *(fy.ClassificationLoss(argmax)(v, torch.ones(6).long()) for argmax in (ours, plain)), v, 1e-6
    )
    assert ours.unconverged_calls == 0


SCORES = torch.zeros(2, 3)
CLASSES = torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fy.EntmaxLoss(0.5), "at least 1"),
        (lambda: fy.EntmaxLoss(reduction="batchmean"), "reduction"),
        (lambda: fy.EntmaxLoss()(SCORES, CLASSES + 1), "class 3"),
        (lambda: fy.EntmaxLoss()(SCORES, CLASSES - 1), "class -1"),
        (lambda: fy.EntmaxLoss()(SCORES, CLASSES.float()), "integer classes"),
        (lambda: fy.EntmaxLoss()(SCORES.T, CLASSES), "axis 1"),
        (lambda: fy.EntmaxLoss()(SCORES, SCORES), "sum to 1"),
        (lambda: fy.EntmaxLoss()(SCORES, CLASSES, torch.ones(3).bool()), "for positions"),
        (lambda: fy.EntmaxLoss(weight=torch.ones(2))(SCORES, CLASSES), "2 entries"),
        (lambda: fy.ClassificationLoss(fy.Gini(), label_smoothing=0.1), "Simplex"),
        (lambda: fy.sparsemax(SCORES, mask=SCORES), "boolean"),
        (lambda: fy.sparsemax(CLASSES), "floating-point"),
        (lambda: fy.sparsemax(SCORES, dim=2), "dim"),
        (lambda: fy.entmax(SCORES, torch.full((2, 1), 0.999)), "at least 1"),
        (lambda: fy.EntmaxLoss(torch.tensor(0.999)), "at least 1"),
        (lambda: fy.EntmaxLoss(torch.full((2,), 1.5)), "single alpha"),
        (lambda: fy.entmax(SCORES, torch.full((3,), 1.5)), "broadcast"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()
