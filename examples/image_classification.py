"""Trains a small convolutional network on scikit-learn's digits, on several ranks that share one pool of workers.

torchrun --nproc-per-node 2 examples/image_classification.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import dataservice as ds


class Digits(torch.utils.data.Dataset):
    def __init__(self, images, labels, noise):
        self.images, self.labels, self.noise = images, labels, noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index]).float()[None] / 16
        return image + self.noise * torch.randn_like(image), int(self.labels[index])


digits = load_digits()
train = ds.DataLoader(Digits(digits.images[300:], digits.target[300:], 0.1), 32, shuffle=True, num_consumers="auto")
test = ds.DataLoader(Digits(digits.images[:300], digits.target[:300], 0), 64, num_consumers="auto")

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))
parallel, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.01)

for epoch in range(4):
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(images), labels).backward()
        optimizer.step()

    counts = torch.zeros(2)
    with torch.no_grad():
        for images, labels in test:  # the ranks' steps may differ, so there is no collective in this loop
            counts += torch.tensor([(model(images).argmax(1) == labels).sum(), len(labels)])
    dist.all_reduce(counts)
    if dist.get_rank() == 0:
        print(f"epoch {epoch + 1}: test accuracy {counts[0] / counts[1]:.1%} on {counts[1]:.0f} images")
dist.destroy_process_group()
