"""What the benchmarks write into the docs."""

import platform
from pathlib import Path

import torch

DOCS = Path(__file__).parents[1] / "docs"


def hardware(device: str, threads: int) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    vectors = torch.backends.cpu.get_cpu_capability()
    return (
        f"{next(names, platform.machine())} with {vectors}, {threads} thread{'s' * (threads > 1)}"
    )


def replace_table(page: str, name: str, lines: list[str]) -> None:
    """It stands between two comments that hold its name."""
    marker = f"<!-- {name} -->"
    before, _, after = (DOCS / page).read_text().split(marker)
    (DOCS / page).write_text("\n".join([before + marker, *lines, marker + after]))
