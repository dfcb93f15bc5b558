"""Reads ptxas's log. A kernel that it complains about still compiles, and is right, but slow."""

import re

MOST_SPILL_BYTES = 64


def complaints(log):
    """Warnings, such as those on serialised wgmmas (C75xx), and kernels that spill too much."""
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert spills, f"the log does not report spills: {log}"
    warnings = re.findall(r".*(?:\(C75\d\d\)|warning).*", log)
    return warnings + [f"{size} bytes of spills" for size in spills if int(size) > MOST_SPILL_BYTES]
