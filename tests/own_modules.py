"""Examples of a user's modules: one class for each group, then some with defects."""

import os
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

from nadirlab.blocks import Conv
from nadirlab.models.detector import Detector
from nadirlab.structures import Instances


class Gate(nn.Module):
    def __init__(self, channels, kernel):
        super().__init__()
        self.conv = nn.Conv2d(channels, 1, kernel, padding=kernel // 2)

    def forward(self, x):
        return x * self.conv(x).sigmoid()


class PoolingBackbone(nn.Module):
    def __init__(self, bands, width):
        super().__init__()
        self.channels = dict.fromkeys(["p3", "p4", "p5"], width)
        self.conv = Conv(bands, width, 3, 2)

    def forward(self, images):
        x = self.conv(images)
        return {level: F.avg_pool2d(x, 2 ** (int(level[1]) - 1)) for level in self.channels}


class ProjectionNeck(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.channels = dict.fromkeys(channels, 32)
        self.convs = nn.ModuleDict({level: Conv(width, 32) for level, width in channels.items()})

    def forward(self, features):
        return {level: conv(features[level]) for level, conv in self.convs.items()}


class OneBox(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.linear = nn.Linear(sum(channels.values()), 2 + classes)

    def forward(self, features):
        return self.linear(torch.cat([x.mean((2, 3)) for x in features.values()], 1))

    def decode(self, raw):
        return torch.cat([raw[:, :2], raw[:, :2] + 30], 1)[:, None], raw[:, None, 2:].sigmoid()

    def loss(self, raw, targets, box_loss):
        boxes = self.decode(raw)[0][targets.images, 0]
        return {"box": box_loss(boxes, targets.boxes).sum(), "class": raw[:, 2:].square().mean()}


class L1(nn.Module):
    def forward(self, predicted, target):
        return (predicted - target).abs().mean(1) / 32


class BandMeanDetector(Detector):
    """Learns the mean of each band, and detects nothing."""

    def __init__(self, classes, bands):
        super().__init__()
        self.means = nn.Parameter(torch.zeros(bands))

    def forward(self, images):
        return images.mean((2, 3)) - self.means

    def loss(self, images, targets):
        return {"means": self(images).square().mean()}

    def predict(self, images, nms_config):
        return [Instances(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long), torch.zeros(0))] * len(images)


class ParameterlessAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()


class DropsChannel(ParameterlessAttention):
    def forward(self, x):
        return x[:, 1:]


class HasUnusedParameter(ParameterlessAttention):
    def __init__(self, channels):
        super().__init__(channels)
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x


class HasTypo(ParameterlessAttention):
    def forward(self, x):
        return self.missing(x)


class MisdeclaredNeck(ProjectionNeck):
    def forward(self, features):
        return features


def compute_reduced_l1(predicted, target):
    return (predicted - target).abs().mean()


class Noisy(ParameterlessAttention):
    def forward(self, x):
        return F.dropout(x, 0.3, self.training)


class FailsAtSecondStep(ParameterlessAttention):
    """Passes the preflight check, which takes one step."""

    def __init__(self, channels, failure):
        super().__init__(channels)
        self.failure = failure
        self.step_count = 0

    def forward(self, x):
        self.step_count += self.training
        if self.step_count < 2:
            return x
        if self.failure == "exit":
            sys.exit()
        if self.failure == "crash":
            os.abort()
        return x * torch.nan if self.failure == "divergence" else torch.ones(2**55)


class Thresholded(ParameterlessAttention):
    def forward(self, x):
        return x * 2 if x.mean() > 0 else x


class Annealed(ParameterlessAttention):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return x * min(self.step_count / 1000, 1)


class StochasticDepth(ParameterlessAttention):
    def forward(self, x):
        return x * 2 if random.random() < 0.5 else x


def compute_normalized_l1(predicted, target):
    errors = (predicted - target).abs().mean(1)
    return errors / errors.detach().mean()
