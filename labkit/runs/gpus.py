"""The GPUs that this process may use, asked of nvidia-smi so that torch need not be loaded."""

import dataclasses
import os
import subprocess

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits")


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str  # as CUDA_VISIBLE_DEVICES takes it
    memory: float  # bytes; infinite where the driver does not say


def find_gpus() -> list[Gpu]:
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    cards = [line.split(", ") for line in listing.stdout.splitlines() if line.count(", ") == 2]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(index for index, _, _ in cards))
    gpus = []
    for name in filter(None, map(str.strip, visible.split(","))):
        if name.startswith("-"):  # CUDA reads no further than an invalid number
            break
        sizes = (size for index, uuid, size in cards if name == index or uuid.startswith(name))
        size = next(sizes, "")
        gpus.append(Gpu(name, int(size) * 2**20 if size.isdigit() else float("inf")))
    return gpus
