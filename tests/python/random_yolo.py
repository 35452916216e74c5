"""Ultralytics' models with random weights, scaled so that their findings are few and varied."""

import json
from pathlib import Path

import numpy as np
import torch
from conftest import ROOT
from PIL import Image, ImageOps
from torch import nn

from cinfer.exporter.samples import pixels

SIZE = 96
LABELS = ["cat", "cup", "café", "spoon"]


def photos(sizes=((192, 128), (120, 192), (192, 192))):
    """Halving these is exact, however it is done. A deep random net makes other boxes of a difference of one level."""
    paths = []
    for name in ("cat", "coffee"):
        for width, height in sizes:
            image = Image.open(ROOT / f"samples/images/{name}.jpg").resize((width // 2, height // 2))
            paths.append(f"{name}-{width}x{height}.png")
            image.resize((width, height), Image.NEAREST).save(paths[-1])
    return paths


def shallow(head, *arguments, **keys):
    """The name of an architecture that has that head on five convolutions."""
    backbone = [[-1, 1, "Conv", [width, 3, 2]] for width in (8, 16, 32, 48, 48)]
    sources = {"Classify": -1, "SemanticSegment": [3, 4]}.get(head, [2, 3, 4])
    layers = {"backbone": backbone, "head": [[sources, 1, head, list(arguments)]]}
    Path("shallow.yaml").write_text(json.dumps({"nc": len(LABELS), **keys, **layers}))
    return "shallow.yaml"


def _last_layers(head, name):
    return [branch[-1] for prefix in ("", "one2one_") for branch in getattr(head, prefix + name, None) or []]


def _standardise(layer, share=None):
    """On the next run, its logits get a spread of 1, and a mean of 0 unless a share is to pass the threshold."""

    def hook(_, __, logits):
        rows = logits.movedim(1 if logits.ndim == 4 else -1, 0).flatten(1)
        mean, spread = rows.mean(1), rows.std(1)
        shift = np.log(1 / 3) - ((rows.T - mean) / spread).amax(1).quantile(1 - share) if share else 0
        layer.weight.div_(spread.view(-1, *[1] * (layer.weight.ndim - 1)))
        layer.bias.sub_(mean).div_(spread).add_(shift)

    return layer.register_forward_hook(hook)


@torch.no_grad()
def checkpoint(architecture, path="best.pt"):
    import ultralytics

    torch.manual_seed(0)
    model = (ultralytics.RTDETR if "rtdetr" in architecture else ultralytics.YOLO)(architecture)
    module, head = model.model.eval(), model.model.model[-1]
    images = [ImageOps.pad(Image.open(photo), (SIZE, SIZE), color=(114,) * 3) for photo in photos()]
    images += [pixels((SIZE, SIZE))]  # the exporter's example, on which the net must not blow up either
    x = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    for layer in module.modules():
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.bias is not None):
            layer.reset_parameters()
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
            layer.weight.uniform_(0.2, 0.5) if len(module.model) > 6 else layer.weight.uniform_(0.8, 1.2)
            layer.bias.uniform_(0, 0.5)
    for layer in _last_layers(head, "cv2"):  # or a box's sides, where they are plain distances, may be negative
        layer.bias.add_(2)
    module(x)
    scorers = [head.dec_score_head[-1]] if "rtdetr" in architecture else _last_layers(head, "cv3")
    hooks = [_standardise(layer, 0.15) for layer in scorers]
    if model.task == "segment":  # or every mask is full, or empty
        hooks += map(_standardise, _last_layers(head, "cv4"))
    module.eval()(x)
    for hook in hooks:
        hook.remove()
    if len(module.names) == len(LABELS):
        module.names = dict(enumerate(LABELS))
    model.ckpt = {"train_args": {"imgsz": SIZE, "task": model.task}}
    model.save(path)
    return path
