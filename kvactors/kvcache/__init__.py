"""Where KV is kept: the prefix tree, the block pool, and offloading to host memory and disk."""
