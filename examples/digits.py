"""Trains a small NumPy network on scikit-learn's handwritten digits, with batches made by worker processes."""

import time

import numpy as np
from sklearn.datasets import load_digits

import dataservice as ds


def augment(sample, rng):
    image = sample["image"] / 16 + rng.normal(0, 0.1, (8, 8))
    return {**sample, "image": image.astype(np.float32).ravel()}


def forward(layers, images):
    hidden = np.maximum(images @ layers[0], 0)
    return hidden, hidden @ layers[1]


def step(layers, images, labels, rate=0.2):
    hidden, scores = forward(layers, images)
    error = np.exp(scores - scores.max(1, keepdims=True))
    error /= error.sum(1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    layers[0] -= rate / len(labels) * images.T @ (error @ layers[1].T * (hidden > 0))
    layers[1] -= rate / len(labels) * hidden.T @ error


digits = load_digits()
samples = ds.Dataset.from_arrays({"image": digits.images, "label": digits.target}).shuffle(reshuffle=False)
train = samples.skip(300).shuffle().random_map(augment).batch(32)
test = samples.take(300).batch(300)[0]
print(train.explain())

layers = [np.random.default_rng(0).normal(0, 0.1, shape) for shape in ((64, 128), (128, 10))]
with train.distribute() as loader:
    began = time.perf_counter()
    for epoch in range(20):
        for batch in loader:
            step(layers, batch["image"], batch["label"])
        if epoch % 5 == 4:
            guesses = forward(layers, test["image"].reshape(-1, 64) / 16)[1].argmax(1)
            accuracy = np.mean(guesses == test["label"])
            print(f"epoch {epoch + 1}: test accuracy {accuracy:.1%} after {time.perf_counter() - began:.1f} s")

    loader.set_epoch(0)
    same = all(np.array_equal(a["image"], b["image"]) for a, b in zip(loader, train, strict=True))
    print(f"the workers' batches equal the inline run's: {same}")
