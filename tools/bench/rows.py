"""What the GPU benchmark measures: its cases, and the rows of each."""

from dataclasses import dataclass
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
    precision: str = "fp16"
    case: str = "fp16"

    @property
    def title(self) -> str:
        return self.model if self.size == STANDARD_SIZE else f"{self.model} at {self.size}"


@dataclass(frozen=True)
class Case:
    summary: str
    shapes: list[Row]
    precisions: tuple[str, ...] = ("fp16",)
    columns: tuple[str, ...] = PEERS + OURS
    native_only: bool = False  # tuning may not choose cuDNN or cuBLASLt
    architecture: int | None = None  # of the PTX that the library is built as, to stand in for an older GPU
    shared_kb: int | None = None


def _rows(models: tuple[str, ...], batches: tuple[int, ...], size: int = STANDARD_SIZE) -> list[Row]:
    return [Row(model, batch, size) for model in models for batch in batches]


CLASSIFIERS = [
    *_rows(("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "vit_b_16"), (1, 32, 256)),
    # These show whether the gains carry over to other models and sizes.
    *_rows(("resnext50_32x4d", "vgg16", "mobilenet_v3_large"), (1, 64)),
    Row("resnet50", 7, 320),
]
DEPLOYED = [
    *_rows(("yolo11n", "yolov8s"), (1, 32), 640),
    *_rows(("unet_resnet34",), (1, 16), 512),
    Row("hrnet_w18", 64),
    Row("upscaler", 4, 256),
    Row("densenet121", 128),
    Row("efficientnet_v2_s", 64, 384),
    Row("convnextv2_b", 64),
    Row("eva02_s", 32, 336),
    Row("sam_b", 1, 1024),
    Row("swin_t", 128),
    Row("dinov2_s_518", 16, 518),
    *_rows(("clip_l14",), (1, 64)),
    Row("siglip_so400m", 32),
]
_THREE_BATCHES, _TWO_BATCHES = (_rows(("resnet50", "vit_b_16"), batches) for batches in ((1, 32, 256), (1, 64)))

# Each is a flag of bench.py.
CASES = {
    "fp16": Case("the classifiers in fp16; the default", CLASSIFIERS),
    "sm80": Case("sm_80 PTX, held to 99 KB of shared memory", _THREE_BATCHES, ("fp16",), OURS, True, 80, 99),
    "sm75": Case("sm_75 PTX, held to 64 KB of shared memory", _THREE_BATCHES, ("fp16",), OURS, True, 75, 64),
    "bf16": Case("bf16 beside fp16", _THREE_BATCHES, ("fp16", "bf16"), OURS, True),
    "tf32": Case("tf32, with the peers in tf32", _TWO_BATCHES, ("tf32",)),
    "fp32": Case("strict fp32, with the peers in strict fp32", _TWO_BATCHES, ("fp32",)),
    "deployed": Case("detectors, segmenters and large encoders, untuned", DEPLOYED, columns=(*PEERS, "native")),
}


def choose_rows(case: str, names: list[str] | None, batches: list[int] | None, size: int | None) -> list[Row]:
    """The case's rows that have these models and batches. Other models, or both at once, make new rows."""
    own = CASES[case].shapes
    shapes = [row for row in own if row.batch in (batches or [row.batch])]
    if names:
        sizes = {row.model: row.size for row in reversed([*own, *CLASSIFIERS, *DEPLOYED])}
        shapes = []
        for name in names:
            listed = [] if batches else [row for row in own if row.model == name]
            shapes += listed or _rows((name,), tuple(batches or (1, 32, 256)), sizes.get(name, STANDARD_SIZE))
    rows = (
        Row(r.model, r.batch, size or r.size, precision, case) for r in shapes for precision in CASES[case].precisions
    )
    return list(dict.fromkeys(rows))
