"""export_module.py OUT.json: exports a PyTorch module of your own, then runs it without PyTorch's help."""

import sys

import numpy as np
import torch
from torch import nn

import cinfer


class Grader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, stride=2, padding=1)
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16, 3)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image).relu()
        return self.head((x + self.block(x)).mean((2, 3)))


def main(path: str) -> None:
    module = Grader().eval()  # load your trained state_dict here
    cinfer.export(
        module,
        path,
        torch.randn(1, 3, 64, 64),
        image={"color": "rgb", "resize": [64, 64], "mean": [0.5] * 3, "std": [0.5] * 3},
        labels=["good", "scratched", "dented"],
        task="classify",
    )

    batch = torch.randn(4, 3, 64, 64)
    difference = np.abs(cinfer.load(path, precision="fp32")(batch.numpy()) - module(batch).detach().numpy()).max()
    print(f"largest difference from PyTorch: {difference:.1e}")
    print(f"now try: infer {path} IMAGE")


if __name__ == "__main__":
    main(*sys.argv[1:])
