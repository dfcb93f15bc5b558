"""Reads ptxas's log. A kernel that it complains about still compiles, and is right, but slow."""

import re

MOST_SPILL_BYTES = 64


def warnings(log):
    """Such as those on serialised wgmmas, or an ignored setmaxnreg (C75xx)."""
    assert "ptxas info" in log, log
    return re.findall(r".*(?:\(C75\d\d\)|warning).*", log)


def complaints(log):
    """Also the kernels that spill too much."""
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert spills, f"the log does not report spills: {log}"
    return warnings(log) + [f"{x} bytes of spills" for x in spills if int(x) > MOST_SPILL_BYTES]
