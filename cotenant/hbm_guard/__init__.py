"""Rewrite PTX so that a kernel yields HBM bandwidth during the radio's holds. It needs no GPU."""
