"""Builds a model by name. Nothing is downloaded, and a package is imported only for a model that needs it.

A name is torchvision's, one of ALIASES, "upscaler", "rt_detr_v2", "timm.NAME", "ultralytics.NAME" or
"smp.ARCHITECTURE.ENCODER".
"""

import os
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

ALIASES = {
    "yolo11n": "ultralytics.yolo11n",
    "yolov8s": "ultralytics.yolov8s",
    "yolo26n": "ultralytics.yolo26n",
    "unet_resnet34": "smp.unet.resnet34",
    "hrnet_w18": "timm.hrnet_w18_small_v2",
    "convnextv2_b": "timm.convnextv2_base",
    "eva02_s": "timm.eva02_small_patch14_336",
    "sam_b": "timm.samvit_base_patch16",
    "swin_t": "timm.swin_tiny_patch4_window7_224",
    "dinov2_s_518": "timm.vit_small_patch14_dinov2",
    "clip_l14": "timm.vit_large_patch14_clip_224",
    "siglip_so400m": "timm.vit_so400m_patch14_siglip_224",
}


class MainOutput(nn.Module):
    """The first tensor of a model that returns several."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        result = self.model(x)
        while isinstance(result, dict | tuple | list):
            result = next(iter(result.values())) if isinstance(result, dict) else result[0]
        return result


class Queries(nn.Module):
    """The boxes and logits of one of Transformers' detectors, side by side."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        result = self.model(x)
        return torch.cat([result.pred_boxes, result.logits], 2)


def rt_detr_v2() -> nn.Module:
    """With a ResNet-50 and COCO's classes."""
    from transformers import RTDetrV2Config, RTDetrV2ForObjectDetection

    config = RTDetrV2Config(id2label={i: str(i) for i in range(80)}, freeze_backbone_batch_norms=False)
    return Queries(RTDetrV2ForObjectDetection(config))


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class GrowingBlock(nn.Module):
    """A residual block in which each convolution reads all the results before it, as in ESRGAN."""

    def __init__(self, width: int, growth: int = 32, depth: int = 4) -> None:
        super().__init__()
        self.grow = nn.ModuleList(
            nn.Sequential(_conv(width + level * growth, growth), nn.LeakyReLU(0.2)) for level in range(depth)
        )
        self.join = _conv(width + depth * growth, width)

    def forward(self, x: Tensor) -> Any:
        features = [x]
        for layer in self.grow:
            features.append(layer(torch.cat(features, 1)))
        return self.join(torch.cat(features, 1)) * 0.2 + x


def upscaler(width: int = 64, blocks: int = 18) -> nn.Module:
    """Makes an image four times as high and wide."""
    model = nn.Sequential(_conv(3, width), *(GrowingBlock(width) for _ in range(blocks)))
    for _ in range(2):
        model.extend(nn.Sequential(nn.Upsample(scale_factor=2), _conv(width, width), nn.LeakyReLU(0.2)))
    return model.append(_conv(width, 3))


def is_classifier(name: str) -> bool:
    return name not in ALIASES and name in torchvision.models.list_models(torchvision.models)


def build(name: str) -> Any:
    """The module with the weights that its constructor gives it. Raises ImportError if its package is missing."""
    package, _, model = ALIASES.get(name, name).partition(".")
    if package == "timm":
        import timm

        # SAM's encoder is used for its map of features.
        return timm.create_model(model, global_pool="") if model.startswith("samvit") else timm.create_model(model)
    if package == "ultralytics":
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
        from ultralytics import YOLO

        detector: Any = YOLO(f"{model}.yaml").model
        if hasattr(head := detector.model[-1], "one2one_cv2"):  # top-k takes the place of suppression
            head.end2end = True
            head.fuse()
        return MainOutput(detector)
    if package == "smp":
        import segmentation_models_pytorch as smp

        architecture, encoder = model.split(".")
        return smp.create_model(architecture, encoder, encoder_weights=None, classes=4)
    if name == "upscaler":
        return upscaler()
    if name == "rt_detr_v2":
        return rt_detr_v2()
    if name in torchvision.models.list_models(torchvision.models.segmentation):
        return MainOutput(torchvision.models.get_model(name, weights_backbone=None))
    if name in ("googlenet", "inception_v3"):
        return torchvision.models.get_model(name, aux_logits=False, init_weights=False)
    return torchvision.models.get_model(name)
