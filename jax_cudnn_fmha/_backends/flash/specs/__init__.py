"""What each kernel is compiled for. Batch, heads, lengths and the band are run-time arguments."""

# ruff: noqa: F401
from .backward import BackwardSpec, BiasGradientSpec, Gives, WideBackwardSpec
from .by_query import ByQueryBackwardSpec, ByQueryForwardSpec, ByQuerySpec, ByQueryWeightsSpec
from .features import SPLIT_COLUMNS, WIDEST_NARROW, Spec, float16_parts, is_wide, score_hook
from .forward import DecodeSpec, ForwardSpec, SoftmaxSpec, TangentSpec
from .kernel import (
    AnyKernel,
    BackwardKernel,
    ByQueryKernel,
    DecodeKernel,
    ForwardKernel,
    Kernel,
    SmallKernel,
    SparseBackwardKernel,
    SparseForwardKernel,
    SparseKernel,
)
from .small import SmallSpec
from .sparse import SparseBackwardSpec, SparseForwardSpec, SparseSpec
