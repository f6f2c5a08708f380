"""Assigners as a user writes them."""

from torch import nn

from nadirlab.losses import Assignment


class NearestCells(nn.Module):
    def __init__(self, top_k):
        super().__init__()
        self.top_k = top_k

    def forward(self, candidates):
        distances = candidates.center_offsets.norm(dim=1) / candidates.strides
        return Assignment(selected=candidates.compute_ranks(-distances) < self.top_k, priorities=candidates.ious)


class MaskOnly(nn.Module):
    def forward(self, candidates):
        return candidates.ious > 0.5
