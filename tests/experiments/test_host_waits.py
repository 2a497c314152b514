"""On an accelerator, a step that logs nothing neither waits for the device nor sends it anything."""

import pytest
import torch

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
