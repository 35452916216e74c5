"""Trains the bundled models on Fashion-MNIST, and writes their weights beside this file as fp16."""

import argparse
import gzip
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

EPOCHS = 8
BATCH = 128


def mlp() -> nn.Module:
    return nn.Sequential(
        OrderedDict(flat=nn.Flatten(), fc1=nn.Linear(784, 500), relu1=nn.ReLU(), fc2=nn.Linear(500, 10))
    )


def lenet() -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(1, 20, 5),
            relu1=nn.ReLU(),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Conv2d(20, 50, 5),
            relu2=nn.ReLU(),
            pool2=nn.MaxPool2d(2),
            flat=nn.Flatten(),
            fc1=nn.Linear(800, 500),
            relu3=nn.ReLU(),
            fc2=nn.Linear(500, 10),
        )
    )


MODELS = {"mlp": mlp, "lenet": lenet}


def read_split(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The images, scaled as the models' recipe says, and their labels."""
    images = np.frombuffer(
        gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return (torch.tensor(images).view(-1, 1, 28, 28) / 255 - 0.5) / 0.5, torch.tensor(labels).long()


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    steps = len(images) // BATCH
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=EPOCHS * steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the IDX files")
    data = parser.parse_args().data
    training, (images, labels) = read_split(data, "train"), read_split(data, "t10k")
    for name, make in MODELS.items():
        torch.manual_seed(0)
        model = make()
        train(model, *training)
        save_file(model.half().state_dict(), Path(__file__).with_name(f"{name}.safetensors"))
        with torch.no_grad():
            accuracy = (model.float()(images).argmax(1) == labels).float().mean()
        print(f"{name}: {accuracy:.2%} of the test images", flush=True)


if __name__ == "__main__":
    main()
