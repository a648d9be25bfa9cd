"""Traffic: from a trace to the number of connected UEs."""
