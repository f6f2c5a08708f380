"""D-FINE (Peng et al. 2024), a real-time DETR, as a comparison detector, with the layers and loss of transformers."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.ops import box_convert

from nadirlab.errors import ConfigError
from nadirlab.models.detector import Detector
from nadirlab.models.torchvision_detectors import mask_ignored_regions
from nadirlab.models.weights.weight_import import adapt_input_conv
from nadirlab.structures import LEVELS, PADDING_VALUE, Targets, get_stride

BACKBONE_WIDTHS = {"p2": 64, "p3": 256, "p4": 512, "p5": 1024}  # HGNetv2-B0, the backbone of sizes N and S
DECODER_DEPTH = 3
STEM_KERNEL = "backbone.model.embedder.stem1.convolution.weight"
CLASS_LAYERS = ("denoising_class_embed.", "enc_score_head.", "decoder.class_embed.")
# transformers' name → the logged term, which sums it over the encoder, the decoder layers and the denoising queries.
LOSS_TERMS = {"vfl": "class", "bbox": "l1", "giou": "box", "fgl": "dfl", "ddf": "distillation"}


class DFine(Detector):
    """Its boxes are fractions of the input, so every input is padded to at least the `imgsz` × `imgsz` of training.

    width: of the encoder and the decoder.
    points: the deformable attention's sampling points at each of `levels`.
    queries: reduced to the number of cells, if an image has fewer.
    pretrained: a directory or a Hugging Face model with the initial weights.
    """

    name = "D-FINE"
    uses_nms = False

    def __init__(
        self,
        classes: int,
        bands: int,
        imgsz: int,
        width: int,
        levels: Sequence[str],
        points: Sequence[int],
        encoder_expansion: float,
        encoder_depth: int,
        queries: int = 300,
        pretrained: str | None = None,
    ) -> None:
        super().__init__()
        if not find_spec("transformers"):
            raise ConfigError('D-FINE requires transformers: pip install "nadirlab[detr]"')
        if not levels or tuple(levels) != LEVELS[-len(levels) :] or len(points) != len(levels):
            raise ConfigError(
                f"model.levels={levels}, model.points={points}: choose consecutive levels that end at p5, "
                "and one point count for each"
            )
        if not isinstance(queries, int) or queries < 1:
            raise ConfigError(f"model.queries={queries}: it must be a whole number, at least 1")
        os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # its assertions on tensors cannot be exported to ONNX
        from transformers import DFineConfig, DFineForObjectDetection

        strides = list(map(get_stride, levels))
        config = DFineConfig(
            id2label={label: str(label) for label in range(classes)},
            backbone_config=_build_backbone_config(bands, levels),
            freeze_backbone_batch_norms=False,
            feat_strides=strides,
            encoder_in_channels=[BACKBONE_WIDTHS[level] for level in levels],
            encoder_hidden_dim=width,
            encoder_ffn_dim=4 * width,
            encode_proj_layers=[len(levels) - 1],
            hidden_expansion=float(encoder_expansion),
            depth_mult=encoder_depth / 3,
            d_model=width,
            decoder_in_channels=[width] * len(levels),
            decoder_ffn_dim=4 * width,
            decoder_layers=DECODER_DEPTH,
            decoder_n_points=list(points),
            num_feature_levels=len(levels),
            num_queries=min(queries, sum((imgsz // stride) ** 2 for stride in strides)),
            initializer_bias_prior_prob=0.01,
            tie_word_embeddings=False,  # as in the paper, each decoder layer has its own output layers
        )
        self.imgsz = imgsz
        self.network: Any = DFineForObjectDetection(config)
        del self.network.class_embed, self.network.bbox_embed  # unused copies of the decoder's
        # Identities before. Anchors take the type of these maps, and half precision cannot resolve single pixels.
        self.network.model.decoder_input_proj = nn.ModuleList(_ToFloat32() for _ in levels)
        self.noise_seed = int(torch.randint(2**31, ()))
        if pretrained:
            self._load_pretrained(pretrained)

    def _load_pretrained(self, source: str) -> None:
        try:
            stored = type(self.network).from_pretrained(source, use_safetensors=True).model.state_dict()
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(f"model.pretrained={source} cannot be loaded: {str(error).splitlines()[0]}") from error
        state_dict = self.network.model.state_dict()
        stored[STEM_KERNEL] = adapt_input_conv(stored[STEM_KERNEL], state_dict[STEM_KERNEL].shape[1])
        for name, tensor in state_dict.items():
            if name.endswith("num_batches_tracked"):
                continue
            if name in stored and stored[name].shape == tensor.shape:
                tensor.copy_(stored[name])
            elif not name.startswith(CLASS_LAYERS):
                raise ConfigError(f"model.pretrained={source} is another size of D-FINE: it has no {name} that fits")

    def _pad_images(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The images, centered as in training; their offset (4,) and the padded size (4,), both as x, y, x, y."""
        height, width = images.shape[2:]
        padded_height, padded_width = (torch.sym_max(side, self.imgsz) for side in (height, width))
        left, top = (padded_width - width) // 2, (padded_height - height) // 2
        padding: list[Any] = [left, padded_width - width - left, top, padded_height - height - top]
        offset, size = (images.new_tensor([x, y, x, y]) for x, y in ((left, top), (padded_width, padded_height)))
        return F.pad(images, padding, value=PADDING_VALUE / 255), offset, size

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes (B, queries, 4), xyxy, input pixels, and scores (B, queries, classes)."""
        images, offset, size = self._pad_images(images)
        outputs = self.network.model(images)
        # Queries come by descending encoder score, an order that rounding can change; that of their cells is stable.
        cells = outputs.enc_outputs_class.amax(2).topk(self.network.config.num_queries).indices
        order = cells.argsort()[..., None]
        boxes = outputs.intermediate_reference_points[:, -1].gather(1, order.expand(-1, -1, 4))
        logits = outputs.intermediate_logits[:, -1]
        scores = logits.gather(1, order.expand_as(logits)).float().sigmoid()
        return box_convert(boxes.float(), "cxcywh", "xyxy") * size - offset, scores

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        if targets.ignored is not None:
            images = mask_ignored_regions(images, targets.ignored, targets)
        images, offset, size = self._pad_images(images)
        boxes = box_convert((targets.boxes + offset) / size, "xyxy", "cxcywh")
        masks = [targets.images == index for index in range(len(images))]
        labels = [{"boxes": boxes[mask], "class_labels": targets.labels[mask]} for mask in masks]
        with self._use_step_seed(images.device):
            layer_terms = self.network(images, labels=labels).loss_dict
        terms: dict[str, Any] = defaultdict(int)
        for name, value in layer_terms.items():
            terms[LOSS_TERMS[name.split("_")[1]]] += value.float()
        return dict(terms)

    @contextmanager
    def _use_step_seed(self, device: torch.device) -> Iterator[None]:
        """Denoising draws from the global generator, which concurrent runs share. A batch norm counts the steps."""
        step = int(self.network.model.encoder_input_proj[0][1].num_batches_tracked)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(self.noise_seed + step)
            yield

    @torch.no_grad()
    def fused(self) -> Self:
        for module in list(self.modules()):
            children = list(module.named_children())[:2]
            if [type(child) for _, child in children] == [nn.Conv2d, nn.BatchNorm2d]:
                (conv_name, conv), (norm_name, norm) = children
                module.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))  # type: ignore[arg-type, type-var]
                module.set_submodule(norm_name, nn.Identity())
        for name, module in list(self.named_modules()):
            if type(module).__name__ == "DFineRepVggBlock":
                self.set_submodule(name, _fuse_branches(module))
        return self

    def copy_for_inference(self) -> Self:
        detector = self.copy_fused()
        model = detector.network.model
        model.denoising_class_embed = None
        for layers in (model.decoder.class_embed, model.decoder.lqe_layers):
            for index in range(len(layers) - 1):  # only the last layer's scores are computed
                layers[index] = nn.Identity()
        return detector


class _ToFloat32(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


def _fuse_branches(block: Any) -> nn.Module:
    """One 3×3 convolution from a RepVGG block whose norms are fused."""
    wide, point = block.conv1.conv, block.conv2.conv
    wide.weight += F.pad(point.weight, [1, 1, 1, 1])
    wide.bias += point.bias
    return nn.Sequential(wide, block.activation)


def _build_backbone_config(bands: int, levels: Sequence[str]) -> Any:
    from transformers import HGNetV2Config

    widths = list(BACKBONE_WIDTHS.values())
    return HGNetV2Config(
        num_channels=bands,
        stem_channels=[bands, 16, 16],
        hidden_sizes=widths,
        stage_in_channels=[16, *widths[:-1]],
        stage_mid_channels=[16, 32, 64, 128],
        stage_out_channels=widths,
        stage_num_blocks=[1, 1, 2, 1],
        stage_numb_of_layers=[3, 3, 3, 3],
        use_learnable_affine_block=True,
        out_indices=[LEVELS.index(level) + 1 for level in levels],  # type: ignore[call-arg]
    )
