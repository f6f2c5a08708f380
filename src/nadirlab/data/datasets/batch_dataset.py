"""Training batches. Each is a pure function of seed, epoch and step, whatever the model, device or worker count."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nadirlab.config.schema import AugmentationConfig
from nadirlab.data.datasets.batch_block import BatchBlock, BatchGroup
from nadirlab.data.datasets.tile_dataset import TileDataset
from nadirlab.data.imagery.image_ops import round_up_to_stride
from nadirlab.data.transforms.albumentations_adapter import Albumentations
from nadirlab.data.transforms.box_index import BoxIndex
from nadirlab.data.transforms.canvas_plan import BoxTable, CanvasPlan, CanvasStyles
from nadirlab.data.transforms.crop_sampler import CropSampler
from nadirlab.data.transforms.host_renderer import render_on_host
from nadirlab.data.transforms.mosaic_sampler import sample_mosaics
from nadirlab.structures import Targets

MAX_BLOCK_PIXELS, MAX_BLOCK_STEPS = 2**25, 64
MAX_RECENT_BLOCKS = 32  # how far a run may lag behind another of its seed, and still share its blocks
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples, modulo 1, spread the tiers evenly over the steps

BlockPlan = tuple[list[tuple[CanvasPlan, int]], list[tuple[int, int]]]
"""A plan and a batch size for each shape in a block; and for each step, its plan and its batch in that plan."""


@dataclass(frozen=True)
class BlockRequest:
    epoch: int
    index: int
    rank: int = 0
    world_size: int = 1
    renders_on_device: bool = False  # then only canvases with an albumentations transform are rendered on the host


class TrainingBatches(torch.utils.data.Dataset):
    """Epochs draw crops, or else mosaics; the last `whole_share` of them draw single whole images."""

    def __init__(
        self, tiles: TileDataset, augmentation: AugmentationConfig, epochs: int, batch_size: int, seed: int
    ) -> None:
        self.tiles, self.augmentation, self.batch_size, self.seed = tiles, augmentation, batch_size, seed
        self.first_whole_epoch = epochs - round(epochs * augmentation.whole_share)
        self.first_no_flip_epoch = epochs - round(epochs * augmentation.no_flip_share)
        transforms = augmentation.albumentations
        self.transforms = Albumentations(transforms, tiles.is_oriented) if transforms else None
        width, height = map(round_up_to_stride, tiles.sizes.max(0))
        self.whole_size = (max(width, height),) * 2 if augmentation.mosaic else (width, height)
        self.box_index, self.crops = BoxIndex(tiles), CropSampler(tiles, augmentation)
        self.last_plan: tuple[tuple[int, int] | None, BlockPlan] = None, ([], [])
        self.recent_blocks: dict[BlockRequest, BatchBlock] = {}
        self.crop = 0 if augmentation.crop == 0 else int(self.crops.sides[0])

        # Larger canvases come in smaller batches, so that every step has about as many pixels.
        areas = self.crops.sides**2
        self.tier_batch_sizes = np.round(batch_size * areas[0] / areas).astype(int).clip(min(batch_size, 2))
        steps_per_pixel = self.crops.pixel_shares / (self.tier_batch_sizes * areas)
        self.tier_thresholds = steps_per_pixel.cumsum()[:-1] / steps_per_pixel.sum()
        # An epoch of crops has as many pixels as one pass over the images.
        pixel_count = tiles.sizes[tiles.nonempty_indices].prod(1).sum()
        self.crop_step_count = math.ceil(round(pixel_count * steps_per_pixel.sum(), 6))

    def _draws_crops(self, epoch: int) -> bool:
        return self.crop > 0 and epoch < self.first_whole_epoch

    def _get_augmentation(self, epoch: int) -> AugmentationConfig:
        """Flips hide what depends on direction, such as shadows, SAR layover, or labels that are offset by a pixel."""
        if epoch < self.first_no_flip_epoch:
            return self.augmentation
        return replace(self.augmentation, flip_x=0, flip_y=0, transpose=0, rotation=0)

    def count_steps(self, epoch: int) -> int:
        if self._draws_crops(epoch):
            return self.crop_step_count
        return math.ceil(len(self.tiles.nonempty_indices) / self.batch_size)

    def count_batch_pixels(self, epoch: int) -> int:
        return self.batch_size * (self.crop**2 if self._draws_crops(epoch) else math.prod(self.whole_size))

    def get_block_length(self, epoch: int) -> int:
        return min(max(MAX_BLOCK_PIXELS // self.count_batch_pixels(epoch), 1), MAX_BLOCK_STEPS)

    def count_blocks(self, epoch: int) -> int:
        return math.ceil(self.count_steps(epoch) / self.get_block_length(epoch))

    def __getitem__(self, request: BlockRequest) -> BatchBlock:
        if request in self.recent_blocks:
            return self.recent_blocks[request]
        block = self._build_block(request)
        if not any(len(group.host_pixels) for group in block.groups):  # plans and boxes alone take little memory
            self.recent_blocks = dict([*self.recent_blocks.items(), (request, block)][-MAX_RECENT_BLOCKS:])
        return block

    def _build_block(self, request: BlockRequest) -> BatchBlock:
        plans, order = self.plan_block(request.epoch, request.index)
        groups = []
        for plan, batch_size in plans:
            # A short last batch still gives each process an image.
            canvases = np.arange(len(plan)).reshape(-1, batch_size)[:, request.rank % batch_size :: request.world_size]
            group = self.build_group(plan.select_canvases(canvases.ravel()), request.renders_on_device)
            groups.append(replace(group, batch_size=canvases.shape[1], global_batch_size=batch_size))
        return BatchBlock(request.index * self.get_block_length(request.epoch), groups, order)

    def load_batch(self, epoch: int, step: int) -> tuple[Tensor, Targets]:
        """One batch, rendered on the host: uint8 pixels (B, H, W, bands) and their targets."""
        group = self.build_batch(epoch, step)
        return group.host_pixels, group.get_targets(0)

    def build_batch(self, epoch: int, step: int, renders_on_device: bool = False) -> BatchGroup:
        block_index, offset = divmod(step, self.get_block_length(epoch))
        plans, order = self.plan_block(epoch, block_index)
        group_index, batch_index = order[offset]
        plan, batch_size = plans[group_index]
        canvases = batch_index * batch_size + np.arange(batch_size)
        return self.build_group(plan.select_canvases(canvases), renders_on_device)

    def plan_block(self, epoch: int, index: int) -> BlockPlan:
        if self.last_plan[0] != (epoch, index):
            self.last_plan = (epoch, index), self._sample_block(epoch, index)
        return self.last_plan[1]

    def _sample_block(self, epoch: int, index: int) -> BlockPlan:
        rng, length = np.random.default_rng([self.seed, epoch, index + 1]), self.get_block_length(epoch)
        steps = np.arange(index * length, min((index + 1) * length, self.count_steps(epoch)))
        if self._draws_crops(epoch):
            phases = (epoch * self.crop_step_count + steps) * GOLDEN_RATIO % 1
            tiers = np.searchsorted(self.tier_thresholds, phases, "right")
            shapes, group_indices = np.unique(tiers, return_inverse=True)
            plans = [self._plan_crops(epoch, tier, int((tiers == tier).sum()), rng) for tier in shapes]
        else:
            tiles = np.random.default_rng([self.seed, epoch]).permutation(self.tiles.nonempty_indices)
            batches = [tiles[step * self.batch_size : (step + 1) * self.batch_size] for step in steps]
            # Non-square images are transposed a batch at a time, since a batch has one shape.
            is_rectangular = self.whole_size[0] != self.whole_size[1]
            is_transposed = is_rectangular & (rng.random(len(steps)) < self._get_augmentation(epoch).transpose)
            shapes, group_indices = np.unique(np.c_[list(map(len, batches)), is_transposed], False, True, axis=0)
            plans = []
            for group_index, (_, transposed) in enumerate(shapes):
                members = np.stack([batches[step] for step in np.flatnonzero(group_indices == group_index)])
                plans.append(self._plan_mosaics(epoch, members, transposed if is_rectangular else None, rng))
        sequence = group_indices.tolist()
        return plans, [(group, sequence[:step].count(group)) for step, group in enumerate(sequence)]

    def _plan_crops(self, epoch: int, tier: int, step_count: int, rng: np.random.Generator) -> tuple[CanvasPlan, int]:
        batch_size, side = int(self.tier_batch_sizes[tier]), int(self.crops.sides[tier])
        sampler = copy.copy(self.crops)  # its tiers stay, whatever the rotation
        sampler.augmentation = self._get_augmentation(epoch)
        patches = sampler.sample_patches(tier, step_count * batch_size, rng)
        # Cubic, because evaluated images are not interpolated, and bilinear weights blur an object of a few pixels.
        styles = self._sample_styles(epoch, np.ones(step_count * batch_size), None, rng)
        return CanvasPlan((side, side), (side, side), True, styles, patches), batch_size

    def _plan_mosaics(
        self, epoch: int, tile_indices: np.ndarray, transposed: bool | None, rng: np.random.Generator
    ) -> tuple[CanvasPlan, int]:
        """`tile_indices` is (batches, batch size)."""
        probability = self.augmentation.mosaic * (epoch < self.first_whole_epoch)
        patches, mixup_weights = sample_mosaics(
            self.tiles, tile_indices.ravel(), self.whole_size, self._get_augmentation(epoch), probability, rng
        )
        styles = self._sample_styles(epoch, mixup_weights, transposed, rng)
        output_size = self.whole_size[::-1] if transposed else self.whole_size
        return CanvasPlan(self.whole_size, output_size, False, styles, patches), tile_indices.shape[1]

    def _sample_styles(
        self, epoch: int, mixup_weights: np.ndarray, transposed: bool | None, rng: np.random.Generator
    ) -> CanvasStyles:
        count, augmentation = len(mixup_weights), self._get_augmentation(epoch)
        transpose = augmentation.transpose if transposed is None else transposed
        flips = rng.random((count, 3)) < [augmentation.flip_x, augmentation.flip_y, transpose]
        hsv_gains = 1 + rng.uniform(-1, 1, (count, 3)) * augmentation.hsv
        # A child generator, so that adding a transform leaves the geometry as it was.
        (transform_rng,) = rng.spawn(1)
        probabilities = self.transforms.probabilities if self.transforms else np.zeros(0)
        seeds = transform_rng.integers(2**31, size=count)
        is_active = transform_rng.random((count, len(probabilities))) < probabilities
        return CanvasStyles(mixup_weights, hsv_gains, flips, seeds, is_active)

    def build_group(self, plan: CanvasPlan, renders_on_device: bool = False) -> BatchGroup:
        """The canvases of `plan` as one batch."""
        boxes, styles = self.box_index.transform_boxes(plan, self.augmentation.min_side), plan.styles
        transformed = np.flatnonzero(styles.active_transforms.any(1))
        host_canvases = transformed if renders_on_device else np.arange(len(plan))
        pixels = render_on_host(self.tiles, plan.select_canvases(host_canvases))
        if self.transforms:
            parts = [boxes[~np.isin(boxes.canvases, transformed)]]
            for canvas, position in zip(transformed, np.searchsorted(host_canvases, transformed)):
                table = boxes[slice(*np.searchsorted(boxes.canvases, [canvas, canvas + 1]))]
                draws = styles.active_transforms[canvas], styles.transform_seeds[canvas]
                moved, labels = self.transforms.apply_transforms(pixels[position], table.boxes, table.labels, *draws)
                parts.append(BoxTable(moved, labels, np.full(len(labels), canvas)))
            boxes = BoxTable.concatenate(parts)
            boxes = boxes[boxes.canvases.argsort(kind="stable")]
        return BatchGroup(plan, len(plan), len(plan), boxes, host_canvases, torch.from_numpy(pixels))
