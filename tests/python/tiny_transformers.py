"""Transformers' vision families at their smallest, each with its own kind of image processor."""

import torch
import transformers as hf
import zoo

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
TEXT = SMALL | {"vocab_size": 3000, "max_position_embeddings": 12, "bos_token_id": 2998, "eos_token_id": 2999}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
DETECTOR = {"d_model": 32, "num_queries": 20, "num_labels": 5, "encoder_layers": 1, "decoder_layers": 2}
DETECTOR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "layer_type": "basic"}
REAL_TIME = DETECTOR | {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3, "encoder_in_channels": [16, 24, 32]}
REAL_TIME |= {"freeze_backbone_batch_norms": False}
EDGES = {"shortest_edge": 128, "longest_edge": 200}


def square(side):
    return {"height": side, "width": side}


def detr():
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(**RESNET, out_indices=[4]), **DETECTOR)
    return hf.DetrForObjectDetection(config), hf.DetrImageProcessorPil(size=EDGES)


def deformable_detr():
    config = hf.DeformableDetrConfig(backbone_config=hf.ResNetConfig(**RESNET, out_indices=[2, 3, 4]), **DETECTOR)
    config.d_model = 64  # its group norms have 32 groups
    return hf.DeformableDetrForObjectDetection(config), hf.DeformableDetrImageProcessorPil(size=EDGES)


def rt_detr(kind="RTDetr"):
    backbone = hf.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    config = getattr(hf, f"{kind}Config")(backbone_config=backbone, **REAL_TIME)
    return getattr(hf, f"{kind}ForObjectDetection")(config), hf.RTDetrImageProcessorPil(size=square(128))


def rt_detr_v2():
    return rt_detr("RTDetrV2")


def d_fine():
    backbone = hf.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 8, 16, 24],
        stage_mid_channels=[8] * 4,
        stage_out_channels=[8, 16, 24, 32],
        hidden_sizes=[8, 16, 24, 32],
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[2] * 4,
        use_learnable_affine_block=True,
        out_indices=[2, 3, 4],
    )
    config = hf.DFineConfig(backbone_config=backbone, depth_mult=0.34, **REAL_TIME)
    return hf.DFineForObjectDetection(config), hf.RTDetrImageProcessorPil(size=square(128))


def yolos():
    config = hf.YolosConfig(**SMALL, image_size=[64, 96], num_detection_tokens=20, num_labels=5)
    return hf.YolosForObjectDetection(config), hf.YolosImageProcessorPil(size=EDGES)


def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2]}
    stages |= {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "mlp_ratios": [1, 1]}
    config = hf.SegformerConfig(**stages, decoder_hidden_size=16, num_labels=4)
    return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessorPil(size=square(64))


def depth_anything():
    backbone = hf.Dinov2Config(
        **SMALL | {"num_hidden_layers": 4}, image_size=70, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    sizes = {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 16}
    config = hf.DepthAnythingConfig(backbone_config=backbone, head_hidden_size=8, **sizes)
    config.depth_estimation_type = "metric"  # with random weights, the other's ReLU leaves mostly zeros
    processor = hf.DPTImageProcessorPil(size=square(70), keep_aspect_ratio=True, ensure_multiple_of=14)
    return hf.DepthAnythingForDepthEstimation(config), processor


def swin2sr():
    config = hf.Swin2SRConfig(embed_dim=8, depths=[2], num_heads=[2], upsampler="pixelshuffledirect")
    return hf.Swin2SRForImageSuperResolution(config), hf.Swin2SRImageProcessorPil()


def sam():
    vision = SMALL | {"image_size": 64, "patch_size": 8, "window_size": 3, "global_attn_indexes": [1]}
    config = hf.SamConfig(
        vision_config=vision | {"output_channels": 16, "mlp_dim": 64, "num_pos_feats": 8},
        prompt_encoder_config={"hidden_size": 16, "image_size": 64, "patch_size": 8},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    return hf.SamModel(config), hf.SamImageProcessorPil(size={"longest_edge": 64}, pad_size=square(64))


def clip():
    config = hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=16)
    return hf.CLIPModel(config), hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square(32))


def siglip():
    config = hf.SiglipConfig(text_config=TEXT, vision_config=VISION)
    return hf.SiglipModel(config), hf.SiglipImageProcessorPil(size=square(32))


def saved(family, folder, processor=None):
    """Writes the family's model, with random weights, and its processor. Gives both as Transformers loads them."""
    torch.manual_seed(0)
    module, own = family()
    trained = {name: value.clone() for name, value in module.named_parameters() if not value.requires_grad}
    zoo.randomise(module, zoo.images(4, 128, seed=0))
    module.load_state_dict({name: value for name, value in trained.items() if value.numel() == 1}, strict=False)
    module.save_pretrained(folder)
    (processor or own).save_pretrained(folder)
    return type(module).from_pretrained(folder), processor or own
