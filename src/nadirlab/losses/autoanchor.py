"""YOLOv5's AutoAnchor: k-means and a genetic search that fit anchors to a dataset's box sizes."""

import numpy as np
import torch
from scipy.cluster.vq import kmeans
from torch import Tensor

from nadirlab.losses.anchor import MAX_RATIO, compute_anchor_ratio

MIN_RECALL = 0.98
MUTATION_COUNT = 1000
MAX_BOXES = 20_000


def refit_anchors(anchors: Tensor, sizes: Tensor) -> Tensor:
    """Anchors (L, A, 2) for boxes of `sizes` (M, 2), in input pixels. They change only if their recall improves."""
    flat_anchors = anchors.flatten(0, 1)
    if _compute_best_possible_recall(flat_anchors, sizes) > MIN_RECALL:
        return anchors
    # A fixed seed: every run on one dataset gets the same anchors.
    rng = np.random.default_rng(0)
    sample = sizes[rng.permutation(len(sizes))[:MAX_BOXES]]
    best = _cluster_sizes(sample, len(flat_anchors), rng)
    fitness = _compute_fitness(best, sample)
    for _ in range(MUTATION_COUNT):
        mutant = best * torch.from_numpy(rng.lognormal(0, 0.05, best.shape)).float()
        if (score := _compute_fitness(mutant, sample)) > fitness:
            best, fitness = mutant, score
    if _compute_best_possible_recall(best, sizes) <= _compute_best_possible_recall(flat_anchors, sizes):
        return anchors
    return best[best.prod(1).argsort()].view_as(anchors)


def _cluster_sizes(sizes: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    std = sizes.std(0, correction=0).clamp(min=1e-3)
    centers = kmeans((sizes / std).numpy(), min(count, len(sizes)), rng=rng)[0]
    # Few distinct sizes give fewer clusters than anchors; mutation moves the duplicates apart.
    return torch.from_numpy(np.resize(centers, (count, 2))) * std


def _compute_best_possible_recall(anchors: Tensor, sizes: Tensor) -> float:
    return (compute_anchor_ratio(sizes, anchors).amin(1) < MAX_RATIO).float().mean().item()


def _compute_fitness(anchors: Tensor, sizes: Tensor) -> float:
    best = compute_anchor_ratio(sizes, anchors).amin(1)
    return ((best < MAX_RATIO) / best).mean().item()
