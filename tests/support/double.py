"""A stand-in for cuDNN that interprets graph descriptions in NumPy.

It copies cuDNN's conventions and its known faults, and returns NaN wherever cuDNN promises nothing,
so the whole cuDNN route can be tested without a GPU.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_fmha import UnsupportedError
from jax_cudnn_fmha._backends.cudnn.library import Cudnn, Plan
from tests.support import pointwise

_LOG2_E = np.float32(np.log2(np.e))


def cudnn(target, support_check=None):
    """`support_check` lets a real cuDNN refuse a description too."""

    def plan(text):
        description = json.loads(text)
        _refuse(description, target)
        if support_check:
            support_check(text, target.sm)
        return Plan(engine=-1, workspace_bytes=0)

    def run(handler, text, inputs, outputs):
        def interpret(*arrays):
            description = json.loads(text)
            assert handler == description["pass"]
            return _interpret(description, target, outputs, *arrays)

        return jax.pure_callback(interpret, list(outputs), *inputs)

    return Cudnn(target, plan, run)


def _refuse(description, target):
    tensors = {x["name"]: x for x in description["inputs"] + description["outputs"]}
    b, n, t, d = tensors["q"]["dims"]
    *_, s, dv = tensors["v"]["dims"]
    if "only_dbias" in description:
        assert target.sm == 90 and d % 8 == dv % 8 == 0
        return
    backward, program = description["pass"] == "backward", "score_program" in description
    banded = "left_bound" in description or "bottom_right" in description
    refusals = {
        "dtype": tensors["q"]["dtype"] not in ("bfloat16", "float16"),
        "page size": "page_table" in tensors and s.bit_count() != 1,
        "head size": d % 8 or dv % 8 or (backward and max(d, dv) > 256),
        "one query and one key": backward and t == s == 1,
        "band without lengths": banded and t > s and "q_lengths" not in tensors,
        "bottom-right with bias or dropout": "bottom_right" in description
        and tensors.keys() & {"bias", "dropout_mask", "dropout_seed"}
        and not program,
        "score program": backward and program and target.sm != 90,
        "dbias beside a gradient program": "dbias" in tensors and "gradient_program" in description,
        "dbias dtype": "dbias" in tensors and tensors["dbias"]["dtype"] != tensors["q"]["dtype"],
    }
    for cause, refused in refusals.items():
        if refused:
            raise UnsupportedError(f"the test double refuses it: {cause}")
    # cuDNN accepts these, and then fails at launch or computes garbage.
    assert max(b, n) <= 65535 and not (backward and b == n == t == 1)
    if "total_queries" in description:
        assert d % 16 == dv % 16 == 0 and not (backward and d > 192 and 64 < dv <= 128)
        assert max(description["total_queries"], description["total_keys"]) * n * d < 2**31
    elif "pieces" in description:
        assert b * description["pieces"] <= 65535
    else:
        assert all(np.prod(x["dims"]) < 2**31 or 0 in x["strides"] for x in tensors.values())
    pointwise.check_form(description, tensors)
    if "dropout_mask" in tensors:
        assert tensors["dropout_mask"]["dims"][2:] == [t, s]
    if "bias" in tensors:
        assert tensors["bias"]["dims"][2:] == [t, s]
        assert target.sm == 90 or (s % 8 == 0 and 0 not in tensors["bias"]["strides"])


def _view(flat, tensor):
    """Addresses the buffer as cuDNN does: by dims and strides, counted in elements."""
    assert flat.dtype == jnp.dtype(tensor["dtype"])
    assert np.dot(np.subtract(tensor["dims"], 1), tensor["strides"]) < flat.size
    strides = [stride * flat.itemsize for stride in tensor["strides"]]
    return np.ndarray(tensor["dims"], flat.dtype, flat, strides=strides)


def _interpret(description, target, shapes, *arrays):
    results = [np.full(shape.size, np.nan, shape.dtype) for shape in shapes]
    tensors = {x["name"]: x for x in description["inputs"] + description["outputs"]}
    buffers = dict(zip(tensors, [np.array(x).reshape(-1) for x in arrays] + results, strict=True))
    for name in buffers.keys() & {"dropout_seed", "dropout_offset"}:
        buffers[name] = buffers[name].view(np.int64)

    if description.get("fill_gaps"):
        _fill_gaps(description, buffers)
    for slot, views in enumerate(_problems(tensors, buffers)):
        outputs = {x["name"]: views.pop(x["name"]) for x in description["outputs"]}
        with np.errstate(all="ignore"):
            kernel = _CacheKernel if "pieces" in description else _Kernel
            kernel = _BiasGradientKernel if "only_dbias" in description else kernel
            kernel(description, target, views, slot).write(outputs)
    return [result.reshape(shape.shape) for result, shape in zip(results, shapes, strict=True)]


def _fill_gaps(description, buffers):
    """Like the extension's kernel, which asks only the last slot that starts before a token."""
    for tensor in description["outputs"]:
        name, size = tensor["name"], tensor["strides"][2]
        tokens, starts = buffers[name].reshape(-1, size), buffers[tensor["ragged_offsets"]][:-1]
        ends = starts + size * buffers["kv_lengths" if name in ("dk", "dv") else "q_lengths"]
        assert (ends[:-1] <= starts[1:]).all()
        elements = size * np.arange(len(tokens))
        slot = np.searchsorted(starts, elements, side="right") - 1
        tokens[(slot < 0) | (elements >= ends[slot])] = -np.inf if name == "stats" else 0


def _problems(tensors, buffers):
    """The whole batch at once or, in the ragged layout, one document at a time."""
    if "q_offsets" not in tensors:
        yield {name: _view(buffers[name], tensor) for name, tensor in tensors.items()}
        return
    for name in ("q_offsets", "k_offsets"):
        assert (np.diff(buffers[name]) >= 0).all()
    for slot in np.flatnonzero(buffers["q_lengths"]):
        views = {name: x[slot : slot + 1] for name, x in buffers.items() if "lengths" in name}
        assert views["kv_lengths"] > 0
        for name, tensor in tensors.items():
            if "ragged_offsets" in tensor:
                length = views["kv_lengths" if name[-1] in "kv" else "q_lengths"].item()
                _, heads, longest, size = tensor["dims"]
                assert length <= longest
                start = buffers[tensor["ragged_offsets"]][slot]
                views[name] = _view(
                    buffers[name][start:], tensor | {"dims": [1, heads, length, size]}
                )
            elif name == "dropout_seed":
                views[name] = buffers[name]
            elif name.startswith("input") or name.endswith("_index"):
                whole = _view(buffers[name], tensor)
                views[name] = whole[slot : slot + 1, :, :1] if len(whole) > 1 else whole
        yield views


class _Kernel:
    """All arrays are [B, heads, tokens, size]."""

    def __init__(self, description, target, inputs, slot):
        self.description, self.target = description, target
        self.dtype = inputs["q"].dtype
        self.x = {n: x if x.dtype.kind == "i" else x.astype(np.float32) for n, x in inputs.items()}
        self.q = self.x["q"]
        self.group = self.q.shape[1] // self.x["k"].shape[1]
        self.k, self.v = (np.repeat(self.x[name], self.group, axis=1) for name in "kv")
        self.t, self.s = self.q.shape[2], self.k.shape[2]
        self.q_length = self.x.get("q_lengths", self.t)
        self.kv_length = self.x.get("kv_lengths", self.s)
        self.rows = np.arange(self.t)[:, None]
        self.scale = np.float32(description["scale"])
        self.dropout = self.x.get("dropout_mask", np.float32(1))
        if "dropout_seed" in inputs:
            # The forward kernel for one query numbers the weights in its own way.
            odd_kernel = description["pass"] == "forward" and self.t == 1
            odd_kernel &= "total_queries" not in description
            seed = inputs["dropout_seed"].item() % 2**64
            generator = np.random.default_rng([seed, slot, odd_kernel])
            rate = description["dropout_rate"]
            kept = generator.random((*self.q.shape[:3], self.s)) >= rate
            self.dropout = np.float32(kept / (1 - rate))

    def write(self, outputs):
        results = self._forward() if self.description["pass"] == "forward" else self._backward()
        for name, output in outputs.items():
            shared = tuple(axis for axis in range(4) if output.shape[axis] == 1)
            result = np.where(self.kv_length == 0, np.nan, results[name])
            output[...] = result.sum(axis=shared, keepdims=True)

    def _rounded(self, x):
        return x.astype(self.dtype).astype(np.float32)

    def _keep(self):
        keys = np.arange(self.s)
        keep = (self.rows < self.q_length) & (keys < self.kv_length)
        diagonal = self.rows
        if self.description.get("bottom_right"):
            diagonal = diagonal + self.kv_length - self.q_length
        if "left_bound" in self.description:
            keep = keep & (keys > diagonal - self.description["left_bound"])
        if "right_bound" in self.description:
            keep = keep & (keys <= diagonal + self.description["right_bound"])
        return keep

    def _scores(self):
        scores = self.q @ self.k.swapaxes(2, 3) * self.scale
        if self.scale <= 0:
            return np.full_like(scores, np.nan)
        if "score_program" not in self.description:
            return scores + self.x.get("bias", np.float32(0))
        self.values = self.x | {"score": scores}
        return pointwise.run(self.description["score_program"], self.values, "score")

    def _forward(self):
        scores = np.where(self._keep(), self._scores() * _LOG2_E, -np.inf)
        peak = scores.max(axis=-1, keepdims=True)
        empty = peak == -np.inf
        weights = np.exp2(scores - np.where(empty, 0, peak))
        total = weights.sum(axis=-1, keepdims=True)
        out = self._rounded(weights * self.dropout) @ self.v / np.where(empty, 1, total)
        stats = (peak + np.log2(total)) / _LOG2_E
        undefined = (self.rows >= self.q_length) | (empty & (self.target.sm != 90))
        # The kernel for one query goes wrong in programs that read a value for each head.
        by_head = [x for x in self.x if x == "row_offset" or x.startswith("input")]
        one_query = self.t == 1 and "total_queries" not in self.description
        undefined = undefined | (one_query and bool(by_head))
        out, stats = (np.where(undefined, np.nan, x) for x in (out, stats))
        return {"o": out, "stats": stats}

    def _backward(self):
        stats, d_out = self.x["stats"], self.x["do"]
        weights = np.exp(np.where(self._keep(), self._scores() - stats, -np.inf))
        mean = (d_out * self.x["o"]).sum(axis=-1, keepdims=True)
        d_scores = weights * (d_out @ self.v.swapaxes(2, 3) * self.dropout - mean)
        d_logits = d_scores
        if program := self.description.get("gradient_program"):
            d_logits = pointwise.run(program, self.values | {"d_score": d_scores}, "d_score")
        scaled = self._rounded(d_logits * self.scale)
        results = {
            "dq": scaled @ self.k,
            "dk": self._sum_groups(scaled.swapaxes(2, 3) @ self.q),
            "dv": self._sum_groups(self._rounded(weights * self.dropout).swapaxes(2, 3) @ d_out),
            # cuDNN keeps only the scaled gradient of the scores, and undoes the scale afterwards.
            "dbias": scaled / self.scale,
        }
        # Without lengths, the scores of 0 beyond the end of a tile can go unmasked, and overflow.
        if "q_lengths" not in self.x and np.isinf(np.exp(-stats)).any():
            for name in ["dq"] * (self.s % 128 == 64) + ["dk", "dv"] * (self.t == 1):
                results[name][...] = np.nan
        return results

    def _sum_groups(self, x):
        return self._rounded(x).reshape(x.shape[0], -1, self.group, *x.shape[2:]).sum(axis=2)


class _CacheKernel(_Kernel):
    """With pieces, the extension reads no key that no row sees, and defines every row."""

    def __init__(self, description, target, inputs, slot):
        if (table := inputs.pop("page_table", None)) is not None:
            assert ((table >= 0) & (table < len(inputs["k"]))).all()
            for name in "kv":
                inputs[name] = np.stack([np.hstack(inputs[name][row.ravel()]) for row in table])
        super().__init__(description, target, inputs, slot)

    def _keep(self):
        return super()._keep() & (np.arange(self.s) >= self.x.get("first_keys", 0))

    def write(self, outputs):
        scores, keep = self._scores(), self._keep()
        if cap := self.description.get("soft_cap"):
            scores = cap * np.tanh(scores / cap)
        stats = np.logaddexp.reduce(np.where(keep, scores, -np.inf), axis=-1, keepdims=True)
        values = np.where(keep.any(axis=-2)[..., None], self.v, 0)
        outputs["o"][...] = self._rounded(np.where(keep, np.exp(scores - stats), 0)) @ values
        outputs["stats"][...] = stats


class _BiasGradientKernel(_Kernel):
    """The extension's own, which has none of cuDNN's faults and rounds only its result."""

    def write(self, outputs):
        stats, offset, mean, _ = np.split(self.x["row_stats"], 4, axis=-1)
        keep = self._keep() & (self.x.get("mask", 1) != 0) & (stats != -np.inf)
        scores = self.q @ self.k.swapaxes(2, 3) * self.scale + self.x["bias"]
        dropout = self.dropout / np.float32(1 - self.description.get("dropout_rate", 0))
        d_weights = self.x["do"] @ self.v.swapaxes(2, 3) * dropout
        terms = np.where(keep, np.exp(scores - offset - stats) * (d_weights - mean), 0)
        examples, heads, *_ = outputs["dbias"].shape
        for i, j in np.ndindex(examples, heads):
            outputs["dbias"][i, j] = terms[i::examples, j::heads].sum(axis=(0, 1))
