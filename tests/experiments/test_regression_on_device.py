"""`experiment=regression` on the pretend accelerator."""


def test_a_regression_step_that_logs_nothing_never_waits(watched):
    run = watched("experiment=regression experiment.steps=5 beta=1e-9")
    assert run.steps == [0, 1, 2, 3, 4]
    assert run.unlogged == []
