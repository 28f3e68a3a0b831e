"""Trains a small convolutional network on a folder of images, on several ranks that share one pool of workers.

torchrun --nproc-per-node 2 examples/image_classification.py [FOLDER]

FOLDER holds train/CLASS/*.jpg and val/CLASS/*.jpg. Without it, scikit-learn's digits are written out as such a folder.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import dataservice as ds
from dataservice import image

SIZE = 32

to_floats = image.Compose([image.ToTensor(), image.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
# There is no flip, since a mirrored digit is no digit. For photographs, add image.RandomHorizontalFlip().
train_transform = image.Compose(
    [
        image.RandomResizedCrop(SIZE, scale=(0.8, 1.0)),
        image.ColorJitter(brightness=0.2, contrast=0.2),
        to_floats,
        image.RandomErasing(p=0.1),
    ]
)
val_transform = image.Compose([image.Resize(SIZE), image.CenterCrop(SIZE), to_floats])


def write_digits(folder):
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("val" if number < 300 else "train") / str(label) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).resize((48, 48)).save(path)


def make_model(classes):
    layers = [nn.Conv2d(3, 16, 4, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, classes))


def count_correct(model, loader):
    """Returns the right answers and the images, summed over all ranks."""
    counts = torch.zeros(2)
    with torch.no_grad():
        for images, labels in loader:
            counts += torch.tensor([(model(images).argmax(1) == labels).sum(), len(labels)])
    dist.all_reduce(counts)
    return counts.tolist()


def train(folder, epochs):
    # With decode=False a transform gets the file's bytes, so it decodes only the part that it crops.
    train_files = ds.Dataset.from_image_folder(folder / "train", decode=False)
    val_files = ds.Dataset.from_image_folder(folder / "val", decode=False, classes=train_files.classes)
    train_data = train_files.shuffle().random_map(lambda sample, rng: (train_transform(sample[0], rng), sample[1]))
    val_data = val_files.map(lambda sample: (val_transform(sample[0]), sample[1]))
    train_loader = train_data.batch(32).distribute(num_consumers="auto", framework="torch")
    val_loader = val_data.batch(64).distribute(num_consumers="auto", framework="torch")

    torch.manual_seed(0)
    model = make_model(len(train_files.classes))
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    with train_loader, val_loader:
        for epoch in range(epochs):
            for images, labels in train_loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(parallel(images), labels).backward()
                optimizer.step()
            correct, total = count_correct(model, val_loader)
            if dist.get_rank() == 0:
                print(f"epoch {epoch + 1}: test accuracy {correct / total:.1%} on {total:.0f} images")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [arguments.folder or Path(scratch)]
        if arguments.folder is None and dist.get_rank() == 0:
            write_digits(Path(scratch))
        dist.broadcast_object_list(folders)  # all ranks read the folder of rank 0
        train(folders[0], arguments.epochs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
