"""What the GPU benchmark measures, and the speed-ups over the best peer that cinfer aims for."""

from typing import NamedTuple

STANDARD_SIZE = 224
PEERS = ("eager", "graph", "compiled", "fused")
# cinfer with --tune, and cinfer with --backend native and no tuning.
OURS = ("tuned", "native")
# How much longer than `tuned` a `native` run may take, and how long tuning may take.
NATIVE_LIMIT = 1.2
TUNING_LIMIT_S = 30


class Row(NamedTuple):
    model: str
    batch: int
    size: int = STANDARD_SIZE

    @property
    def title(self) -> str:
        return self.model if self.size == STANDARD_SIZE else f"{self.model} at {self.size}"


_MAIN_TARGETS = {
    "resnet18": (2.2, 1.4, 1.5),
    "resnet50": (2.2, 1.4, 1.5),
    "mobilenet_v2": (2.2, 1.7, 2.0),
    "efficientnet_b0": (2.0, 1.5, 1.6),
    "convnext_tiny": (1.6, 1.5, 1.6),
    "vit_b_16": (1.5, 1.2, 1.25),
}
TARGETS = {
    **{
        Row(model, batch): target
        for model, targets in _MAIN_TARGETS.items()
        for batch, target in zip((1, 32, 256), targets, strict=True)
    },
    # These show whether the gains carry over to other models and sizes.
    **{Row(model, batch): 1.0 for model in ("resnext50_32x4d", "vgg16", "mobilenet_v3_large") for batch in (1, 64)},
    Row("resnet50", 7, 320): 1.0,
}
ROWS = list(TARGETS)
