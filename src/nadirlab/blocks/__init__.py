"""Building blocks. Configs and checkpoints store the import paths exported here."""

from nadirlab.blocks.aspp import ASPP
from nadirlab.blocks.attention import CBAM, ECA, EMA, SE, CoordinateAttention, SimAM
from nadirlab.blocks.c3k2 import C3k2
from nadirlab.blocks.conv import Conv
from nadirlab.blocks.csp import C3, SPP, SPPCSPC, C2f
from nadirlab.blocks.dyhead import DyHead
from nadirlab.blocks.elan import ADown, GelanBlock
from nadirlab.blocks.fusion import AdaptiveConcat
from nadirlab.blocks.lightweight import GhostBlock, GSConvBlock, PConvBlock
from nadirlab.blocks.lsk import LSKBlock
from nadirlab.blocks.resampling import CARAFE, BilinearUpsample, DySample, SPDConv
from nadirlab.blocks.rfa import RFAConvBlock
from nadirlab.blocks.weighted_fusion import ASFF, BiFPNFusion

__all__ = [
    "ASFF",
    "ASPP",
    "C3",
    "CARAFE",
    "CBAM",
    "ECA",
    "EMA",
    "SE",
    "SPP",
    "SPPCSPC",
    "ADown",
    "AdaptiveConcat",
    "BiFPNFusion",
    "BilinearUpsample",
    "C2f",
    "C3k2",
    "Conv",
    "CoordinateAttention",
    "DyHead",
    "DySample",
    "GSConvBlock",
    "GelanBlock",
    "GhostBlock",
    "LSKBlock",
    "PConvBlock",
    "RFAConvBlock",
    "SPDConv",
    "SimAM",
]  # fmt: skip
