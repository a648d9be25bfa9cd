"""Green-context partitions of the GPU."""
