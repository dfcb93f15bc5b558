"""The values that pass between the layers: a call's options, its arrays, and each pass's results.

Above the lowering, arrays share any number of leading batch dimensions. Below it, in adapters and
backends, they have exactly one.
"""

# ruff: noqa: F401
from .axes import Arrays, Sizes, map_arrays
from .backend import Adapter, Backend, PassName
from .config import BATCH, FIRST_CAPTURE, HEAD, KEY, ROW, SCORE, Config, Implementation, Modifier
from .gradients import Gradients, differentiated, for_gradients, with_primals
from .groups import Draft, Dropout, KvScales, Lengths, Paging, PoolScales, RaggedLengths, SegmentIds
from .masks import MaskBlocks, MaskSource, ModifierInputs
from .operands import LARGEST_HEAD, UNBOUNDED, Operands, stats_dtype, wide_dtype
from .outputs import (
    ABSORBING_BIAS,
    UNREACHABLE_LSE,
    Cotangents,
    Normaliser,
    Outputs,
    Weights,
    blank_outputs,
)
from .selection import Selection
