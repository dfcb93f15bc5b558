"""The test double's reading of a description's pointwise programs."""

import numpy as np


def _divide(a, b):
    return np.float32(a) * (1 / np.float32(b))


def _power(a, b):
    """As on the GPU, where a negative base gives NaN."""
    with np.errstate(all="ignore"):
        return np.exp2(b * np.log2(a))


def _index(axis):
    return lambda x: np.arange(x.shape[axis]).reshape((-1, 1) if axis == 2 else -1)


_EXACT_ON_INTEGERS = {"add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge"}
_NAMED_ALIKE = ["abs", "floor", "ceil", "exp", "log", "sqrt", "tanh", "add"]
_OPERATIONS = {name: getattr(np, name) for name in _NAMED_ALIKE} | {
    "row": _index(2),
    "column": _index(3),
    "identity": lambda x: x,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh_gradient": lambda d, x: d * (1 - np.tanh(x) ** 2),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "pow": _power,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select": lambda if_true, if_false, condition: np.where(condition, if_true, if_false),
}


def run(program, values, argument):
    """Adds each result to `values`, and returns the last."""
    last = values[argument]
    for step in program:
        dtype = step.get("dtype", "float32")
        if step["op"] == "constant":
            values[step["result"]] = np.asarray(float(step["value"])).astype(dtype)
            continue
        arguments = [values[name] for name in step["args"]]
        if step["op"] not in _EXACT_ON_INTEGERS:
            arguments = [np.float32(x) for x in arguments]
        result = np.asarray(_OPERATIONS[step["op"]](*arguments))
        if dtype == "int32" and result.dtype.kind == "f":
            result = np.rint(result)
        last = values[step["result"]] = result.astype(dtype)
    return np.broadcast_to(last, values[argument].shape)


def check_form(description, tensors):
    """cuDNN refuses other forms, fails to compile them, crashes or is wrong."""
    steps = description.get("score_program", []) + description.get("gradient_program", [])
    leaves = tensors.keys() | {step["result"] for step in steps if step["op"] == "constant"}
    uses = {name for step in steps for name in step["args"]}
    assert not any(step["args"][0] in leaves for step in steps if step["args"])
    assert not any(step["args"][1] in tensors for step in steps if step["op"] == "select")
    inputs = [tensors[name]["dims"] for name in uses & tensors.keys()]
    rows = tensors["q"]["dims"][2]
    assert all(t == rows or b == s == 1 for b, _, t, s in inputs)
    assert description["pass"] == "forward" or sum(s == 1 < t for *_, t, s in inputs) <= 2
