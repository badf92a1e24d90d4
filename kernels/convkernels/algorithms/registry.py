"""The installed families. A tuning tries them, and a guess prefers them, in this order."""

from convkernels.algorithms.contract import Algorithm, Rewrite
from convkernels.algorithms.cudnn.family import Cudnn
from convkernels.algorithms.depthwise.family import Depthwise, DepthwiseBanded
from convkernels.algorithms.direct import Direct
from convkernels.algorithms.fft.family import Fft
from convkernels.algorithms.implicit_gemm.filter_family import ImplicitGemmFilter
from convkernels.algorithms.implicit_gemm.pixel_family import ImplicitGemm
from convkernels.algorithms.naive import Naive
from convkernels.algorithms.products.gemm import Gemm, Im2col
from convkernels.algorithms.products.planar import PlanarGemm
from convkernels.algorithms.products.sequence import SequenceGemm
from convkernels.algorithms.products.tap_gemm import TapGemm
from convkernels.algorithms.rewrites.block_pixels import BlockPixels
from convkernels.algorithms.rewrites.crop import Crop
from convkernels.algorithms.rewrites.group_loop import GroupLoop
from convkernels.algorithms.rewrites.layout import ChannelsFirst, ChannelsLast, FromNchw4
from convkernels.algorithms.rewrites.merge_groups import MergeGroups
from convkernels.algorithms.rewrites.mirror import Mirror
from convkernels.algorithms.rewrites.pad_channels import PadChannels
from convkernels.algorithms.rewrites.phases import Phases
from convkernels.algorithms.rewrites.space_to_depth import SpaceToDepth
from convkernels.algorithms.rewrites.split import Split
from convkernels.algorithms.rewrites.sub_grids import SubGrids
from convkernels.algorithms.rewrites.through_float32 import ThroughFloat32
from convkernels.algorithms.rewrites.unfused import Unfused

FAMILIES: dict[str, Algorithm | Rewrite] = {}


def register(family: Algorithm | Rewrite) -> None:
    FAMILIES[family.name] = family


register(DepthwiseBanded())
register(Depthwise())
register(SequenceGemm())
register(PlanarGemm())
register(Gemm())
register(ImplicitGemm())
register(ImplicitGemmFilter())
register(Fft())
register(Cudnn())
register(Im2col())
register(TapGemm())
register(BlockPixels())
register(ChannelsFirst())
register(ChannelsLast())
register(Crop())
register(FromNchw4())
register(GroupLoop())
register(MergeGroups())
register(Mirror())
register(PadChannels())
register(Phases())
register(SpaceToDepth())
register(Split())
register(SubGrids())
register(ThroughFloat32())
register(Unfused())
register(Direct())
register(Naive())
