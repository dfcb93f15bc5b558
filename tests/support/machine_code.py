"""Reads a cubin's instructions, to find a fault of ptxas that its log does not show."""

import importlib.metadata
import re
import subprocess
import tempfile
from collections import defaultdict

_LINE = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([A-Z0-9]+)(\S*) ?(.*?) ?;", re.M)


def disassemble(cubin):
    wheel = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [wheel.locate_file("nvidia/cu13/bin/nvdisasm"), "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _predecessors(lines):
    labels = {label: i for i, (label, *_) in enumerate(lines) if label}
    before = defaultdict(list)
    for i, (_, guard, opcode, _, operands) in enumerate(lines):
        if opcode == "BRA":
            before[labels[re.search(r"\.L_\w+", operands)[0]]].append(i)
        if guard or opcode not in ("BRA", "EXIT") or "," in operands:
            before[i + 1].append(i)
    return before


def _written(opcode, suffix, operands):
    if not (first := re.match(r"R(\d+)", operands)):
        return range(0)
    count = 4 if opcode == "LDSM" or ".128" in suffix else 2 if ".64" in suffix else 1
    return range(int(first[1]), int(first[1]) + count)


def overwritten_operands(cubin):
    """Products with a warp's own rows that may read rounded weights from those registers instead.

    See StationaryRows::let_go. Such products are those that do not transpose their right operand.
    """
    lines = _LINE.findall(disassemble(cubin))
    before, written = _predecessors(lines), [_written(*line[2:]) for line in lines]
    assert any(line[2] == "HGMMA" for line in lines)

    def writers(register, start):
        seen, pending = set(), [start]
        while pending:
            for i in set(before[pending.pop()]) - seen:
                seen.add(i)
                if register in written[i]:
                    yield lines[i][2]
                else:
                    pending.append(i)

    return [
        operands
        for i, (*_, opcode, _, operands) in enumerate(lines)
        if opcode == "HGMMA" and "tnspB" not in operands
        if (left := re.match(r"R\d+, R(\d+)", operands))
        if any("F2FP" in writers(int(left[1]) + x, i) for x in range(4))
    ]


def _registers(suffix, operands):
    """Those that an instruction names, with the neighbours that a wide access takes."""
    count = 4 if ".128" in suffix else 2 if ".64" in suffix or ".WIDE" in suffix else 1
    first, *others = [int(x) for x in re.findall(r"\bR(\d+)", operands)] or [None]
    return set() if first is None else {*range(first, first + count), *others}


def registers_at_calls(cubin, function):
    """Those that the function touches, and those of GEMMs that still run while it is called."""
    text = disassemble(cubin)
    code = re.search(rf"(?ms)^\$\w+\$_Z\d+{function}\w+:$(.*?)^\s+\.(?:type|section)", text)[1]
    touched = set().union(*(_registers(*line[3:]) for line in _LINE.findall(code)))
    # The last group is the one that is not committed yet.
    groups, busy = [set()], set()
    for *_, opcode, suffix, operands in _LINE.findall(text):
        if opcode == "HGMMA":
            result, left = re.match(r"R(?:Z|(\d+)), (?:R(\d+))?", operands).groups()
            for first, count in (result, int(suffix.split("x")[1]) // 2), (left, 4):
                groups[-1].update(range(int(first), int(first) + count) if first else ())
            groups += [set()] * ("gsb0" in operands)
        elif opcode == "WARPGROUP" and "DEPBAR" in suffix:
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif opcode == "CALL" and function in operands:
            busy.update(*groups)
    return touched, busy
