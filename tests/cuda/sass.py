"""Reading the machine code of a compiled kernel."""

import importlib.metadata
import re
import subprocess
import tempfile

_DISASSEMBLER = next(
    path.locate()
    for path in importlib.metadata.files("nvidia-cuda-nvdisasm")
    if path.name == "nvdisasm"
)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([_DISASSEMBLER, "--print-code", file.name], text=True)


def loops(cubin):
    """Return the opcodes of each loop, which runs from a label to the last branch back to it."""
    opcodes, labels, ends = [], {}, {}
    for line in disassemble(cubin).splitlines():
        if label := re.fullmatch(r"(\.L_\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.search(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)(.*);", line):
            opcodes.append(instruction[1])
            target = re.search(r"\.L_\w+", instruction[2])
            if opcodes[-1].startswith("BRA") and target and target[0] in labels:
                ends[target[0]] = len(opcodes)
    return [opcodes[labels[name] : end] for name, end in ends.items()]
