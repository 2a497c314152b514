"""Train the MNIST classifier whose features define the `fid_digits` metric.

ebmlab ships the result as metrics/digit_classifier.pt. Replacing that file changes the metric, so that new
scores can no longer be compared with stored ones.
"""

import argparse
from pathlib import Path

import torch

from ebmlab.data.images import to_pixels
from ebmlab.data.mnist import read_mnist
from ebmlab.metrics.extractors import DigitClassifier
from ebmlab.randomness import batch_indices, seeded

SEED = 0
STEPS = 2500
BATCH_SIZE = 128
TRAINING_IMAGES = 55000  # The other 5,000 are the MNIST experiment's validation split.


def main(data_dir: Path, output: Path) -> None:
    x_train, y_train, x_test, y_test = map(torch.from_numpy, read_mnist(data_dir))
    with seeded(SEED, "initialisation"):
        classifier = DigitClassifier()
    optimiser = torch.optim.Adam(classifier.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
    for step in range(STEPS):
        rows = batch_indices(TRAINING_IMAGES, BATCH_SIZE, SEED, step)
        logits = classifier(to_pixels(x_train[rows, None]))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, y_train[rows].long()).backward()
        optimiser.step()
        schedule.step()
    torch.save(classifier.state_dict(), output)
    with torch.no_grad():
        correct = classifier(to_pixels(x_test[:, None])).argmax(1) == y_test
    print(f"Test accuracy {correct.float().mean():.2%}; weights in {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the data folder, which holds MNIST")
    parser.add_argument("output", type=Path, help="the .pt file to write the weights to")
    options = parser.parse_args()
    main(options.data_dir, options.output)
