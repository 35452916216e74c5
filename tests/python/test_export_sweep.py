"""One small model from each of many families, at sizes that aren't square: right wherever the file takes them."""

import pytest
import timm
import torch
import zoo
from agreement import errors, model_file, pytorch

import cinfer

# These must take each size that is tried, if PyTorch does.
OPEN = """convnext_atto convnextv2_atto cs3darknet_focus_s cspresnet50 davit_tiny densenet121 dla34 dpn68
    efficientnet_lite0 efficientvit_b0 ese_vovnet19b_dw fasternet_t0 fastvit_t8 focalnet_tiny_srf gernet_s ghostnet_050
    hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto inception_v3 legacy_seresnet18 legacy_xception
    mambaout_femto mobilenetv3_small_050 mobilenetv4_conv_small_035 mobileone_s0 nextvit_small nf_regnet_b0
    poolformer_s12 pvt_v2_b0 rdnet_tiny regnety_002 repghostnet_050 repvit_m0_9 res2net50_48w_2s resnest14d resnet10t
    resnetv2_18 rexnet_100 selecsls42 shvit_s1 skresnet18 starnet_s050 swiftformer_xs tf_efficientnet_b2 tresnet_m
    twins_pcpvt_small vgg11 xception41 xcit_nano_12_p16_224 segformer unet"""
OTHERS = """beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny crossvit_tiny_240
    deit_tiny_distilled_patch16_224 edgenext_xx_small efficientformerv2_s0 efficientvit_m0 eva02_tiny_patch14_224
    gcvit_xxtiny levit_128s maxvit_pico_rw_256 mixer_s32_224 mobilevit_xxs mvitv2_tiny pit_ti_224
    swin_tiny_patch4_window7_224 tiny_vit_5m_224 visformer_tiny vit_tiny_patch16_224"""
QUICK = ["segformer"]
SHALLOW = {
    "beit_base_patch16_224": {"depth": 2},
    "cait_xxs24_224": {"depth": 2},
    "nextvit_small": {"depths": (1, 2, 5, 1)},
}


def build(name):
    """The module, and the side of its example."""
    if name == "segformer":
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        return SegformerForSemanticSegmentation(SegformerConfig(num_labels=5)), 128
    if name == "unet":
        from segmentation_models_pytorch import Unet

        return Unet("resnet18", encoder_weights=None, classes=3), 128
    module = timm.create_model(name, num_classes=10, **SHALLOW.get(name, {}))
    return module, 128 if name in OPEN.split() else module.pretrained_cfg["input_size"][1]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in f"{OPEN} {OTHERS}".split()]
)
def test_agrees_with_pytorch_wherever_the_file_claims_to(name, tmp_path):
    torch.manual_seed(0)
    (module, side), path = build(name), tmp_path / "model.json"
    zoo.randomise(module, zoo.images(32 if name == "levit_128s" else 4, side, seed=0))  # its head has a batch norm
    for key, parameter in module.named_parameters():
        if key.endswith(".gain"):
            torch.nn.init.ones_(parameter)
    cinfer.export(module, path, zoo.images(1, side), precision="fp32")
    net, verdicts = cinfer.load(path, "cpu"), []
    for batch, size in [(2, (side, side)), (1, (side + 64, side - 64)), (1, (side - 29, side + 22))]:
        x = zoo.images(batch, size, seed=2)
        try:
            wanted = pytorch(module, x)
        except (AssertionError, IndexError, RuntimeError, ValueError):
            verdicts.append("PyTorch refuses")
            continue
        try:
            got = net(x.numpy())
        except cinfer.Error:
            verdicts.append("refused")
            continue
        assert errors(got, wanted).max() <= 1e-3, size
        assert batch == 1 or errors(wanted[:1], wanted[1:]).item() > 1e-2, "the input hardly matters"
        verdicts.append("right")
    print(name, model_file(path)["inputs"][0]["shape"], verdicts)
    assert verdicts[0] == "right"
    assert name not in OPEN.split() or "refused" not in verdicts
