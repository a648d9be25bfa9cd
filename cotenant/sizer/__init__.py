"""The latency model, and the choice of a tier and a hold. It needs no GPU."""
