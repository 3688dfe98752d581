"""Batches for prediction. Padding changes features, so only images that pad alike share one."""

from collections import defaultdict
from collections.abc import Sequence

# Past this many pixels a batch is no faster: a CPU's caches overflow, and a GPU is already busy.
PIXELS_PER_BATCH = {"cpu": 2**19, "cuda": 2**23 + 2**20}
MOST_IMAGES = 32


def equal_batches(sizes: Sequence[tuple[int, int]], multiple: int, device: str) -> list[list[int]]:
    """Indices of the heights and widths, in groups that are equal once padded to `multiple`.

    Each group's length is a power of two, because each length needs a CUDA graph of its own.
    """
    groups = defaultdict(list)
    for index, size in enumerate(sizes):
        groups[tuple(-(-side // multiple) * multiple for side in size)].append(index)
    batches = []
    for (height, width), group in groups.items():
        fitting = PIXELS_PER_BATCH.get(device.partition(":")[0], 0) // (height * width)
        start = 0
        while start < len(group):
            count = max(1, min(fitting, MOST_IMAGES, len(group) - start))
            count = 1 << (count.bit_length() - 1)
            batches.append(group[start : start + count])
            start += count
    return batches
