"""What the figures were measured on: the hardware, and the rate of its disk."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

from .brokers import Failed

FIO = (
    "--name=disk --rw=write --bs=1M --iodepth=8 --ioengine=libaio --direct=1"
    " --fallocate=native --end_fsync=1"
)


def file_system(directory: Path) -> str:
    found = subprocess.check_output(
        ["findmnt", "--noheadings", "--output=FSTYPE", "--target", directory], text=True
    )
    kind = found.split()[-1]
    if kind in ("tmpfs", "ramfs"):
        raise Failed(
            f"{directory} is in memory, where a sync costs nothing. Choose another --scratch."
        )
    return kind


def disk_bytes_per_second(directory: Path, *, small: bool) -> float:
    """Direct sequential writes into a fresh preallocated file."""
    file = directory / "fio"
    command = [
        "fio",
        *FIO.split(),
        "--size=32M" if small else "--size=2G",
        "--runtime=5",
        f"--filename={file.name}",
        "--output-format=json",
    ]
    try:
        return float(
            json.loads(subprocess.check_output(command, cwd=directory))["jobs"][0]["write"][
                "bw_bytes"
            ]
        )
    finally:
        file.unlink(missing_ok=True)


def describe(directory: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()}), "
        f"{memory:.0f} GiB, Linux {platform.release().split('-')[0]}, {file_system(directory)}"
    )
