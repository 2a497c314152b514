"""Train the classifier behind `fid_digits`: train_digit_classifier.py DATA_DIR OUTPUT.pt

The shipped weights define that metric. New weights give scores that do not compare with stored ones.
"""

import argparse
from pathlib import Path

import torch

from ebmlab.data.images import to_pixels
from ebmlab.data.mnist import read_mnist
from ebmlab.metrics.extractors import DigitClassifier
from ebmlab.randomness import batch_indices, seeded

SEED, STEPS, BATCH_SIZE = 0, 2500, 128
TRAINING_IMAGES = 55000  # the rest are the experiment's validation split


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
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("output", type=Path)
    main(**vars(parser.parse_args()))
