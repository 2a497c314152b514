"""On an accelerator, a step that logs nothing neither waits for the device nor sends it anything."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ebmlab import fenchel_young as fy
from ebmlab.continual import MaskedEnergy
from ebmlab.continual.pretraining import TrunkClassifier
from ebmlab.fenchel_young.waiting import Finish, unattended
from ebmlab.randomness import seeded
from ebmlab.runs.execute import execute

COSTS = {
    "wait": [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.numpy(force=True),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[x.argmin()],
        lambda x: x.unique(),
        lambda x: x.long().flatten().bincount(),
        lambda x: torch.linalg.cholesky(x),
        lambda x: x.cpu(),
        lambda x: torch.empty(2, 2).copy_(x),
    ],
    "transfer": [
        lambda x: torch.ones(2).to(x),
        lambda x: x[torch.tensor([0])],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.tensor(1.0, device=x.device),
        lambda x: x.copy_(torch.eye(2)),
    ],
    "float64": [lambda x: x.double()],
    "unrepeatable": [lambda x: x.cumsum(0)],
}


@pytest.mark.parametrize(("kind", "action"), [(kind, action) for kind in COSTS for action in COSTS[kind]])
def test_the_pretend_accelerator_sees_each_cost_and_its_line(accelerator, kind, action):
    with accelerator() as gpu:
        x = torch.eye(2, device=gpu.device).requires_grad_()
        x.square().sum().backward()
        torch.randn(2, generator=torch.Generator(gpu.device).manual_seed(0), device=gpu.device)
        assert gpu.events == []
        action(x.grad)
    assert {(event.kind, event.line) for event in gpu.events} == {
        (kind, f"test_host_waits.py:{action.__code__.co_firstlineno}")
    }


def test_the_pretend_accelerator_refuses_what_cuda_does(accelerator):
    with accelerator() as gpu:
        x = torch.ones(2, device=gpu.device)
        for action in (
            lambda: x + torch.ones(2),
            lambda: torch.ones(2)[x.long()],
            lambda: x.normal_(generator=torch.Generator()),
        ):
            with pytest.raises(RuntimeError, match="device"):
                action()


def test_a_wait_in_a_run_is_seen_at_its_step(watched, hook):
    hook.actions[2] = lambda: torch.ones(1, device="meta").item()
    settings = "experiment=bounds", hook.option
    run, plain = watched(*settings), watched(*settings, pretend=False)
    waits = [event for event in run.unlogged if event.kind == "wait"]
    assert [event.step for event in waits if event.line.startswith("test_host_waits")] == [2]
    torch.testing.assert_close(run.module.state_dict(), plain.module.state_dict())


STREAM = (
    "experiment=continual data=file data.path=tints.npz experiment.tasks=2 experiment.aware_steps=3 "
    "experiment.agnostic_steps=4 beta=1e-9"
)
BLENDED, CACHED = "experiment.boundaries=agnostic", "experiment.augment=false"
EXAMPLES = "loss.negatives=examples"
PRETRAINED = f"{STREAM} experiment.pretraining=['data=file','data.path=tints.npz']"
TAGS = "experiment=multilabel data=file data.path=tags.npz experiment.steps=3"
FEW = "energy.iterations=12"
RUNS = [
    STREAM,
    f"{PRETRAINED} energy=masked {EXAMPLES} {CACHED} {BLENDED}",
    f"{STREAM} energy=softmax_conv loss=replay loss.capacity=10 {BLENDED}",
    f"{STREAM} energy=softmax_mlp loss=online_ewc loss.samples=2",
    f"{STREAM} energy=quadratic beta=0",
    "experiment=pretraining data=file data.path=tints.npz experiment.steps=3",
    f"{TAGS} {FEW} beta=1e-6",
    f"{TAGS} {FEW} energy=spen loss=cross_entropy",
    f"experiment=imitation data=file data.path=walks.npz experiment.steps=3 {FEW}",
]
MORE_RUNS = [
    f"{PRETRAINED} energy=masked energy.batch_norm=training {EXAMPLES} experiment.augment=false",
    f"{STREAM} experiment.feature_labels=all",
    f"{STREAM} energy=gated_mlp {BLENDED}",
    f"{STREAM} energy=gated_patches",
    f"{STREAM} energy=gated_patches {CACHED} loss=labels_trick {BLENDED}",
    f"{PRETRAINED} energy=masked loss=fine_tuning",
    f"{PRETRAINED} energy=softmax_pretrained loss=replay {CACHED}",
    f"{STREAM} energy=softmax_mlp loss=joint",
    f"{TAGS} energy=linear loss=energy",
    f"{TAGS} energy=linear loss=squared_error loss.project=false",
    f"{TAGS} energy=unary loss=perceptron",
    f"{TAGS} energy=unary loss=cross_entropy energy.omega=shannon",
    f"{TAGS} {FEW} loss=perceptron",
    f"{TAGS} {FEW} loss=squared_error loss.project=true energy.omega=shannon",
    f"{TAGS} {FEW} loss=cross_entropy ++loss.unrolled_steps=3",
    f"{TAGS} {FEW} energy.solver=coordinate_ascent",
    f"{TAGS} {FEW} energy.rank=2",
    f"{TAGS} {FEW} energy=concave_spen loss=perceptron",
    f"{TAGS} energy.iterations=1 energy.solver=projected_gradient energy.tolerance=0",
]


@pytest.mark.parametrize("settings", RUNS + [pytest.param(run, marks=pytest.mark.slow) for run in MORE_RUNS])
def test_steps_neither_wait_nor_send_and_learn_what_the_cpu_does(watched, small_files, monkeypatch, settings):
    monkeypatch.setattr("ebmlab.continual.patches.UPDATE_BATCH", 25)
    monkeypatch.setattr("ebmlab.continual.patches.FITTED_PATCHES", 500)
    trunk = {"classifier": TrunkClassifier((3, 16, 16), 6, 0, 2, 4).state_dict(), "recipe": "nothing"}
    run, plain = (watched(settings, pretend=flag, needed={"pretraining": trunk}) for flag in (True, False))
    module = run.module
    # The first step of a task, or of the refit.
    may_wait = {*(module.validation_steps() or ())}
    if hasattr(module, "single_pass"):  # which closes a task within its last step
        may_wait = {3, 4}
    assert {step for step in run.steps if not module.logs_at(step)} - may_wait
    assert [event for event in run.unlogged if event.step not in may_wait] == []
    unportable = [event for event in run.events if event.kind in ("float64", "unrepeatable")]
    assert [event for event in unportable if "diversity.py" not in event.line] == []  # within torch.quantile
    torch.testing.assert_close(module.state_dict(), plain.module.state_dict(), atol=1e-4, rtol=1e-3)
    assert run.curves == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in plain.curves]


@pytest.mark.device
@pytest.mark.parametrize("settings", [run for run in RUNS + MORE_RUNS if "quadratic" not in run])
def test_cuda_itself_sees_no_wait_in_a_step(plan, hook, small_files, device, monkeypatch, settings):
    if device.type != "cuda":
        pytest.skip("only CUDA reports its waits")
    monkeypatch.setattr("ebmlab.training.resume.CHECKPOINT_SECONDS", math.inf)
    longer = (
        "experiment.aware_steps=8 experiment.agnostic_steps=12"
        if STREAM in settings
        else "experiment.steps=8"
    )
    run = plan(*settings.split(), *longer.split(), hook.option, f"device={device}", base=())
    for needed in run.needs.values():
        execute(needed)
    hook.actions[4], hook.actions[5] = (partial(torch.cuda.set_sync_debug_mode, mode) for mode in (2, 0))
    try:
        record = execute(run)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert (record.status, record.message, hook.actions) == ("finished", "", {})


@torch.no_grad()
def test_the_masked_energy_scores_all_labels_without_a_wait(accelerator):
    with seeded(0, "test"):
        energy, features = MaskedEnergy((3, 16, 16), 23, 2, 32, 0.5), torch.randn(5, 32)
    labels = torch.arange(23)
    expected = energy.head(features, labels.expand(5, -1))
    with accelerator() as gpu:
        energy, features, labels = (item.to(gpu.device) for item in (energy, features, labels))
        gpu.events.clear()
        found = energy.head(features, labels.expand(5, -1))
        assert gpu.events == []
        found = found.cpu()
    torch.testing.assert_close(found, expected)


def test_plans_are_sent_in_blocks_whose_size_changes_nothing(watched, small_files, monkeypatch):
    settings = f"{STREAM} energy=softmax_mlp loss=replay loss.capacity=10"
    whole = watched(settings)
    monkeypatch.setattr("ebmlab.accel.prefetch.STEPS_AHEAD", 2)  # as after a resume, they start within a task
    cut = watched(settings)
    assert {event.step for event in cut.unlogged} == {2, 3, 4}
    torch.testing.assert_close(cut.module.state_dict(), whole.module.state_dict(), atol=0, rtol=0)


SOLVED = [
    (fy.RankOneRoot, fy.Gini(), fy.CrossEntropyLoss()),
    (fy.RankOneRoot, fy.Shannon(fy.Simplex()), fy.SquaredErrorLoss()),
    (fy.RankOneRoot, fy.Gini(), fy.PerceptronLoss()),
    (fy.RankOneRoot, fy.Gini(fy.Simplex()), fy.PerceptronLoss()),
    (fy.ProjectedGradient, fy.Gini(), fy.FenchelYoungLoss()),
    (fy.ProjectedGradient, fy.Omega(lambda p: p.square().sum(-1)), fy.SquaredErrorLoss()),
    (fy.CoordinateAscent, fy.Gini(), fy.FenchelYoungLoss()),
]


def masked_problem(device):
    with seeded(0, "test"):
        u, factor, y = torch.randn(16, 4), torch.randn(16, 4, 1) / 2, torch.eye(4)[[0] * 16]
    u[:3, 1], u[2:6, 2] = -torch.inf, -1e9
    return (u.to(device).requires_grad_(), factor.to(device).requires_grad_()), y.to(device)


def losses_and_gradients(argmax, loss, v, y):
    with unattended():
        values = loss(argmax, v, y)
    return values, *torch.autograd.grad(values.sum(), v)


@pytest.mark.parametrize(("solver", "omega", "loss"), SOLVED)
def test_masked_iterations_give_the_cpus_result_whenever_they_end(accelerator, solver, omega, loss):
    layers = [fy.Argmax(fy.Pairwise(), omega, solver(iterations)) for iterations in (1, 20, 25)]
    expected = losses_and_gradients(layers[2], loss, *masked_problem("cpu"))
    with accelerator() as gpu:
        problem = masked_problem(gpu.device)
        gpu.events.clear()
        results = [losses_and_gradients(argmax, loss, *problem) for argmax in layers]
        assert [event for event in gpu.events if event.kind != "unrepeatable"] == []
        _, early, late = ([tensor.cpu() for tensor in result] for result in results)
        assert [int(argmax.unconverged_calls) for argmax in layers] == [1, 0, 0]
    torch.testing.assert_close(early, late, atol=0, rtol=0)
    torch.testing.assert_close(late, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lag", [0, 3])
def test_a_loop_on_cuda_ends_once_the_news_has_arrived_and_never_before(monkeypatch, lag):
    in_flight = []

    def copy(flag, *_, non_blocking):
        in_flight.append((torch.tensor(False), flag))  # until it arrives, its memory says "finished"
        return in_flight[-1][0]

    def record_event():
        (memory, flag), due = in_flight[-1], len(in_flight) + lag
        return SimpleNamespace(query=lambda: len(in_flight) >= due and memory.fill_(flag) is memory)

    def rows(active):
        flag = SimpleNamespace(to=partial(copy, active))
        return SimpleNamespace(is_cpu=False, is_mps=False, is_cuda=True, device=0, any=lambda: flag)

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=record_event))
    finished = Finish()
    assert next(used for used in range(20) if finished(rows(used < 5))) == 5 + lag


@pytest.mark.device
@pytest.mark.parametrize(("solver", "omega", "loss"), SOLVED)
def test_solvers_on_a_real_device_match_the_cpu_and_stop_early(device, solver, omega, loss):
    argmax, (v, y) = fy.Argmax(fy.Pairwise(), omega, solver(2000)), masked_problem(device)
    first, again = (losses_and_gradients(argmax, loss, v, y) for _ in range(2))
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    expected = losses_and_gradients(argmax, loss, *masked_problem("cpu"))
    torch.testing.assert_close(first, expected, atol=1e-4, rtol=1e-4, check_device=False)
    assert argmax.solve(v).iterations < 2000
    assert argmax.unconverged_calls == 0
