"""A timm model as a backbone, at any input size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nadirlab.errors import ConfigError
from nadirlab.models.conv_bn_fusion import fuse_batch_norms
from nadirlab.structures import LEVELS, Features, get_stride

# The timm modules whose models take `dynamic_img_size`. Without it, they accept only their pretraining size.
DYNAMIC_SIZE_MODULES = (
    "deit",
    "eva",
    "swin_transformer",
    "swin_transformer_v2",
    "swin_transformer_v2_cr",
    "vision_transformer",
    "vision_transformer_hybrid",
)
TOKEN_STRIDE = 16  # for a ViT whose patch size is no level's stride


class TimmBackbone(nn.Module):
    """The last feature map at each stride, after the input normalization that the weights were trained with.

    A plain ViT has one stride, so its last map is resampled to every level (ViTDet's simple feature pyramid, Li et al.
    2022, without its convolutions).
    """

    body: Any
    mean: Tensor
    std: Tensor

    def __init__(self, bands: int, name: str, pretrained: bool = True, last_level: str = "p5") -> None:
        super().__init__()
        self.body = _create_feature_extractor(name, bands, pretrained)
        strides = self.body.feature_info.reduction()
        if last_level != "p5" and min(strides) <= get_stride(last_level) < max(strides):
            # timm's getter removes the stages after the last map that is used.
            indices = [index for index, stride in enumerate(strides) if stride <= get_stride(last_level)]
            self.body = _create_feature_extractor(name, bands, pretrained, feature_cls="getter", out_indices=indices)
        self.channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        for key in ("mean", "std"):
            values = torch.tensor(self.body.pretrained_cfg[key])
            self.register_buffer(key, (values if bands == len(values) else values.mean().repeat(bands))[:, None, None])

        index_by_stride = {stride: index for index, stride in enumerate(self.body.feature_info.reduction())}
        self.patch_size: int | None = None
        if len(set(strides)) == 1:
            ((self.patch_size, last_index),) = index_by_stride.items()
            index_by_stride = dict.fromkeys(map(get_stride, LEVELS), last_index)
        self.indices = {
            level: index_by_stride[get_stride(level)] for level in LEVELS if get_stride(level) in index_by_stride
        }
        self.channels = {level: self.body.feature_info.channels()[index] for level, index in self.indices.items()}
        if self.body.pretrained_cfg.get("fixed_input_size"):
            self._check_variable_input_size(name)

    def forward(self, images: Tensor) -> Features:
        height, width = images.shape[2:]
        images = (images - self.mean) / self.std
        if self.patch_size and self.patch_size not in map(get_stride, LEVELS):
            size = height // TOKEN_STRIDE * self.patch_size, width // TOKEN_STRIDE * self.patch_size
            images = F.interpolate(images, size, mode="bilinear")
        maps = self.body(images)
        if self.channels_last:
            maps = [x.permute(0, 3, 1, 2) for x in maps]
        if self.patch_size:
            stride = self.patch_size if self.patch_size in map(get_stride, LEVELS) else TOKEN_STRIDE
            return {level: _resample_map(maps[-1], stride, get_stride(level)) for level in self.indices}
        return {level: maps[index] for level, index in self.indices.items()}

    def fused(self) -> "TimmBackbone":
        if any(isinstance(module, nn.BatchNorm2d) for module in self.modules()):
            fuse_batch_norms(self, self.mean.new_zeros(1, len(self.mean), 64, 64))
        return self

    @torch.no_grad()
    def _check_variable_input_size(self, name: str) -> None:
        try:
            self.eval()(torch.zeros(1, len(self.mean), 64, 96))
        except (AssertionError, RuntimeError, ValueError) as error:
            height, width = self.body.pretrained_cfg["input_size"][1:]
            raise ConfigError(
                f"backbone.name={name} has layers that timm builds for one input size, {height}×{width} px, but "
                f"training crops and validation batches vary in size ({error}); "
                "use a convolutional model, or a Swin, ViT, DeiT or EVA"
            ) from error
        self.train()


def _create_feature_extractor(name: str, bands: int, pretrained: bool, **options: Any) -> Any:
    import timm  # takes a second, so only this backbone imports it

    if not timm.is_model(name):
        raise ConfigError(f"backbone.name={name} is not a timm model; timm.list_models() names them")
    module_name = timm.model_entrypoint(name).__module__.rpartition(".")[2]
    options |= {"dynamic_img_size": True} if module_name in DYNAMIC_SIZE_MODULES else {}
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True, in_chans=bands, **options)
    except Exception as error:  # the hub client raises many unrelated types
        raise ConfigError(
            f"timm could not create backbone.name={name} ({error}); "
            "choose another model, or backbone.pretrained=false to start without its weights"
        ) from error


def _resample_map(x: Tensor, stride: int, output_stride: int) -> Tensor:
    if output_stride < stride:
        return F.interpolate(x, scale_factor=stride / output_stride, mode="bilinear")
    return x if output_stride == stride else F.avg_pool2d(x, output_stride // stride)
