"""What the GPU benchmark measures: its cases, the rows of each, and the sweep that looks for cliffs."""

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
# Detectors whose rows come from a top-k, so that rounding may swap two.
RANKING = ("yolo26n", "rt_detr_v2")
DEPLOYED = [
    *_rows(("yolo11n", "yolov8s"), (1, 32), 640),
    *_rows(RANKING, (1, 16), 640),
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
_TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 googlenet mnasnet1_0 mobilenet_v3_small
    regnet_y_1_6gf resnet50 resnext50_32x4d shufflenet_v2_x1_0 squeezenet1_1 swin_v2_t vgg11_bn vit_b_32"""
_TIMM = """beit_base_patch16_224 coatnet_0_rw_224 convnextv2_tiny cspresnet50 deit3_small_patch16_224 edgenext_small
    efficientformerv2_s1 efficientvit_b1 fastvit_t12 ghostnet_100 hrnet_w18_small_v2 inception_next_tiny levit_256
    maxvit_tiny_rw_224 mixer_b16_224 mobilenetv4_conv_medium mobileone_s1 poolformer_s12 pvt_v2_b1 repvgg_a2
    res2net50_26w_4s resnest26d seresnet50 tf_efficientnetv2_s tiny_vit_11m_224 vit_base_patch16_siglip_224"""
_SMP = """unet.resnet34 unetplusplus.resnet18 fpn.resnet34 deeplabv3plus.mobilenet_v2 linknet.resnet18 pspnet.resnet34
    segformer.mit_b0"""
SWEEP = [
    *_rows((*_TORCHVISION.split(), *(f"timm.{name}" for name in _TIMM.split())), (128,)),
    Row("timm.mobilevit_s", 128, 256),
    Row("timm.eva02_tiny_patch14_336", 64, 336),
    *_rows(("deeplabv3_resnet50", "lraspp_mobilenet_v3_large", *(f"smp.{name}" for name in _SMP.split())), (16,), 512),
    *_rows(
        tuple(f"ultralytics.{name}" for name in ("yolov5n", "yolov8s", "yolov9t", "yolo11n", "yolo12n")), (32,), 640
    ),
]
_THREE_BATCHES, _TWO_BATCHES = (_rows(("resnet50", "vit_b_16"), batches) for batches in ((1, 32, 256), (1, 64)))

_QUANTIZED = [
    *_rows(("resnet50",), (1, 256, 2048)),
    *_rows(("vit_b_16",), (1, 32, 256)),
    *_rows(("clip_l14",), (1, 64)),
    *_rows(("yolov8s",), (1, 32), 640),
]

# Each is a flag of bench.py.
CASES = {
    "fp16": Case("the classifiers in fp16; the default", CLASSIFIERS),
    "sm80": Case("sm_80 PTX, held to 99 KB of shared memory", _THREE_BATCHES, ("fp16",), OURS, True, 80, 99),
    "sm75": Case("sm_75 PTX, held to 64 KB of shared memory", _THREE_BATCHES, ("fp16",), OURS, True, 75, 64),
    "bf16": Case("bf16 beside fp16", _THREE_BATCHES, ("fp16", "bf16"), OURS, True),
    "8bit": Case("INT8 or FP8, as the quantiser picks, beside fp16", _QUANTIZED, ("fp16", "8bit"), OURS, True),
    "sm80-8bit": Case("the same as sm_80 PTX", _rows(("resnet50",), (1, 256)), ("fp16", "8bit"), OURS, True, 80, 99),
    "tf32": Case("tf32, with the peers in tf32", _TWO_BATCHES, ("tf32",)),
    "fp32": Case("strict fp32, with the peers in strict fp32", _TWO_BATCHES, ("fp32",)),
    "deployed": Case("detectors, segmenters and large encoders, untuned", DEPLOYED, columns=(*PEERS, "native")),
}


def usual_size(name: str) -> int:
    return next((row.size for row in (*CLASSIFIERS, *DEPLOYED, *SWEEP) if row.model == name), STANDARD_SIZE)


def choose_rows(case: str, names: list[str] | None, batches: list[int] | None, size: int | None) -> list[Row]:
    """The case's rows that have these models and batches. Other models, or both at once, make new rows."""
    own = CASES[case].shapes
    shapes = [row for row in own if row.batch in (batches or [row.batch])]
    if names:
        shapes = []
        for name in names:
            listed = [] if batches else [row for row in own if row.model == name]
            shapes += listed or _rows((name,), tuple(batches or (1, 32, 256)), usual_size(name))
    rows = (
        Row(r.model, r.batch, size or r.size, precision, case) for r in shapes for precision in CASES[case].precisions
    )
    return list(dict.fromkeys(rows))
