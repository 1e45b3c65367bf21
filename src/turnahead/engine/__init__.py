"""Run a transformer over token sequences that share prefixes. The sampler and the trainer both stand on this."""

import os

# Every step has a new shape, and oneDNN would keep a kernel with its buffers for each of the last 1,024.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
