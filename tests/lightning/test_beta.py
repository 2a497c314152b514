"""`callbacks=beta` acts on the real examples, wherever a step has them."""

import pytest
import torch

import ebmlab
from ebmlab.accel.graphs import has_hooks
from ebmlab.diversity import theta
from ebmlab.runs.execute import execute

SOURCE = """
class Passes(Plain):
    def __init__(self, order: str = "", term: float = 0.0):
        super().__init__()
        self.order, self.term, self.net = order, term, network(outputs=1)

    def training_step(self, batch, step):
        x, noise = batch[0], generator(100 + step)
        fake = torch.randn(x.shape, generator=noise)
        if "chains" in self.order:  # A sampler that starts from the data, and leaves the graph.
            fake = (x + 0.3 * fake).requires_grad_()
            fake = (fake - torch.autograd.grad(self(fake).sum(), fake)[0]).detach()
        if "noisy" in self.order:
            x = 2 * (x + 0.01 * torch.randn(x.shape, generator=noise))
        if "few" in self.order:
            fake = fake[:5]
        if "same" in self.order:
            fake = x
        inputs = [fake, x] if "reversed" in self.order else [x, fake]
        if "stacked" in self.order:
            energies = self(torch.cat(inputs)).split([len(one) for one in inputs])
        else:
            energies = [self(one) for one in inputs]
        real, negative = energies[::-1] if "reversed" in self.order else energies
        loss = real.mean() - negative.mean() + real.square().mean() + negative.square().mean()
        features = torch.tanh(torch.nn.functional.linear(x, self.net[0].weight, self.net[0].bias))
        return loss - self.term * 128 * (features[:, :, None] - features[:, None]).square().sum((1, 2)).mean()

    def loss(self, batch):
        return self(batch[0]).mean() - self(torch.ones(7, 4)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)
"""


def weights(run):
    assert execute(run).message == ""
    return torch.load(run.folder.model)["state_dict"]


@pytest.mark.parametrize(
    "order",
    [
        "apart",
        "reversed",
        "few",
        "stacked",
        "stacked_reversed_few",
        "stacked_noisy_chains",
        "reversed_chains",
    ],
)
def test_it_equals_the_term_on_the_real_examples_written_by_hand(styles, own, order):
    styles(SOURCE)
    settings = ("Passes", "Data", f"+experiment.order={order}", "trainer.max_epochs=1")
    by_hand = weights(own(*settings, "+experiment.term=1e-3"))
    torch.testing.assert_close(weights(own(*settings, "callbacks=beta", "beta=1e-3")), by_hand)


def test_it_asks_where_two_passes_look_alike_and_follows_the_answer(styles, own):
    styles(SOURCE)
    settings = ("Passes", "Data", "+experiment.order=same", "trainer.max_epochs=1")
    with_beta = (*settings, "callbacks=beta", "beta=1e-3")
    assert "Set callbacks.beta.real_pass" in execute(own(*with_beta)).message
    by_hand = weights(own(*settings, "+experiment.term=1e-3"))
    torch.testing.assert_close(weights(own(*with_beta, "callbacks.beta.real_pass=0")), by_hand)
    assert "a step has 2 passes" in execute(own(*with_beta, "callbacks.beta.real_pass=2")).message


def test_the_diversity_is_that_of_the_trained_model_on_the_real_test_examples(styles, own):
    mine = styles(SOURCE)
    record = execute(run := own("Passes", "Data", "callbacks=beta", "beta=1e-3"))
    features = ebmlab.load(run.folder.path).net[:2](mine.rows(2)[0]).detach()
    assert record.metrics["diversity"] == pytest.approx(float(theta(features)))


# A hook that outlives its batch would make every later run in the process sample with another backend.

SKIPPING = """
class Skips(Plain):
    def on_train_batch_start(self, batch, step):
        return -1 if step == 2 else None

    def on_validation_start(self):
        assert not torch.nn.modules.module._global_forward_pre_hooks

    on_train_end = on_validation_start
"""


def test_loading_a_run_leaves_no_hook(styles, own):
    styles(SOURCE)
    execute(run := own("Passes", "Data", "callbacks=beta", "beta=1e-3"))
    assert not has_hooks(ebmlab.load(run.folder.path))


@pytest.mark.parametrize("validation_batches", [0, 1])
def test_a_skipped_batch_leaves_no_hook(styles, own, validation_batches):
    styles(SKIPPING)
    run = own("Skips", "Data", "callbacks=beta", f"++trainer.limit_val_batches={validation_batches}")
    record = execute(run)
    assert (record.status, record.message) == ("finished", "")
