"""Keep the C allocator from handing a step's activations back to the system after every step."""

import torch

_LARGEST_KEPT = 31 << 20


def keep_freed_blocks() -> None:
    """Raise glibc's limit, or page faults can take a third of a small network's training time.

    glibc keeps up to twice the largest block below 32 MiB that it has seen freed (mallopt(3)).
    Showing it one touches no page, and leaves other allocators and the user's own limits alone.
    """
    torch.empty(_LARGEST_KEPT, dtype=torch.uint8, device="cpu")
