"""Models with random weights whose outputs depend on every layer and on the input, for tests and benchmarks."""

import torch
import torchvision
from torch import nn
from torch.nn import functional

# The smallest member of each of torchvision's families, and the smallest image that exercises it.
FAMILIES = {
    "alexnet": 96,
    "vgg11": 64,
    "resnet18": 64,
    "resnext50_32x4d": 64,
    "wide_resnet50_2": 64,
    "densenet121": 64,
    "squeezenet1_1": 64,
    "googlenet": 64,
    "inception_v3": 139,
    "shufflenet_v2_x0_5": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "mnasnet0_5": 64,
    "efficientnet_b0": 64,
    "efficientnet_v2_s": 64,
    "regnet_y_400mf": 64,
    "convnext_tiny": 64,
    "vit_b_32": 224,
    "swin_t": 224,
    "swin_v2_t": 128,
    "maxvit_t": 224,
    "fcn_resnet50": 64,
    "deeplabv3_mobilenet_v3_large": 64,
    "lraspp_mobilenet_v3_large": 64,
    "unet": 64,
    "yolo": 64,
}


def block(inputs, outputs, kernel=3, stride=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


class UNet(nn.Module):
    """Goes up once by transposed convolution and once by interpolation, and pads where a size was odd."""

    def __init__(self, classes=3):
        super().__init__()
        self.down = nn.ModuleList(nn.Sequential(block(a, b), block(b, b)) for a, b in [(3, 16), (16, 32), (32, 64)])
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(64, 32, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)]
        )
        self.up = nn.ModuleList([block(64, 32), block(48, 16)])
        self.head = nn.Conv2d(16, classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x, skip = grow(x), skips.pop()
            x = functional.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
            x = up(torch.cat([skip, x], 1))
        return self.head(x)


class SplitBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        half = channels // 2
        self.first = block(channels, channels, 1, activation=nn.SiLU)
        self.inner = nn.Sequential(block(half, half, activation=nn.SiLU), block(half, half, activation=nn.SiLU))
        self.last = block(3 * half, channels, 1, activation=nn.SiLU)

    def forward(self, x):
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, b + self.inner(b)], 1))


class Yolo(nn.Module):
    """A detector of YOLOv8's shape, whose output is [batch, 4 + classes, anchors] with boxes in pixels."""

    BINS = 8

    def __init__(self, classes=5):
        super().__init__()
        self.fine = nn.Sequential(*(block(a, b, 3, 2, nn.SiLU) for a, b in [(3, 8), (8, 16), (16, 32)]), SplitBlock(32))
        self.coarse = nn.Sequential(block(32, 64, 3, 2, nn.SiLU), SplitBlock(64))
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.pooled = block(192, 64, 1, activation=nn.SiLU)
        self.neck = block(96, 64, activation=nn.SiLU)
        self.heads = nn.ModuleList(nn.Conv2d(64, 4 * self.BINS + classes, 1) for _ in range(2))

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        once = self.pool(coarse)
        coarse = self.pooled(torch.cat([coarse, once, self.pool(once)], 1))
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1))
        return torch.cat([self.decode(self.heads[0](fine), 8), self.decode(self.heads[1](coarse), 16)], 2)

    def decode(self, level, stride):
        rows, columns = torch.meshgrid(*(torch.arange(size) + 0.5 for size in level.shape[2:]), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1).to(level)
        bins, scores = level.flatten(2).split([4 * self.BINS, level.shape[1] - 4 * self.BINS], 1)
        shares = bins.view(level.shape[0], 4, self.BINS, -1).transpose(2, 3).softmax(3)
        before, after = (shares @ torch.arange(self.BINS).to(level)).chunk(2, 1)
        result = torch.cat([centres + (after - before) / 2, before + after, scores.sigmoid()], 1)
        result[:, :4] *= stride
        return result


def images(count, size, seed=1):
    """Noise at several scales, over a colour that differs from image to image."""
    random = torch.Generator().manual_seed(seed)
    height, width = (size, size) if isinstance(size, int) else size
    scales = [torch.randn(count, 3, cells, cells, generator=random) for cells in (1, 4, 16)]
    fine = torch.randn(count, 3, height, width, generator=random)
    return (fine + sum(functional.interpolate(scale, (height, width)) for scale in scales)) / 2


def ends_residual_branch(module):
    """The last norm of each residual block."""
    for part in module.modules():
        adds = getattr(part, "use_res_connect", False) or type(part).__name__ in ("BasicBlock", "Bottleneck")
        adds |= getattr(part, "apply_residual", False) or type(part).__name__ == "ResBottleneckBlock"
        if adds:
            branch = [(name, x) for name, x in part.named_modules() if not name.startswith(("downsample", "proj"))]
            yield [x for _, x in branch if isinstance(x, nn.BatchNorm2d)][-1]


@torch.no_grad()
def randomise(module, calibration):
    """Gives every parameter a random value, and batch norms the statistics of the `calibration` batch."""
    random = torch.Generator().manual_seed(0)
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)
    for part in module.modules():
        for name, parameter in part.named_parameters(recurse=False):
            if isinstance(part, norms) and name == "weight":
                low, high = 0.5, 1.5
            elif isinstance(part, nn.BatchNorm2d):
                low, high = 0.5, 1
            elif name.endswith("weight") and parameter.ndim > 1:
                high = (3 / parameter[0].numel()) ** 0.5 * (2**0.5 if isinstance(part, nn.Conv2d) else 1)
                low = -high
            else:
                low, high = (0.1, 0.3) if "scale" in name or name == "gamma" else (-0.1, 0.1)
            parameter.uniform_(low, high, generator=random)
    for norm in ends_residual_branch(module):
        norm.weight *= 0.2
    module.eval()
    if batch_norms := [part for part in module.modules() if isinstance(part, norms[:2])]:
        for norm in batch_norms:
            norm.reset_running_stats()
            norm.train().momentum = None
        module(calibration)
    return module.eval()


def build(name, size=None, **options):
    """A torchvision model, "unet" or "yolo", in eval mode. It is the same in every process."""
    if name in ("unet", "yolo"):
        module = {"unet": UNet, "yolo": Yolo}[name](**options)
    else:
        if name in ("googlenet", "inception_v3"):
            options |= {"aux_logits": False, "init_weights": False, "transform_input": True}
        if name in torchvision.models.list_models(torchvision.models.segmentation):
            options |= {"weights_backbone": None}
        module = torchvision.models.get_model(name, **options)
    size = size or FAMILIES.get(name, 224)
    return randomise(module, images(8 if size < 200 else 4, size, seed=0))
