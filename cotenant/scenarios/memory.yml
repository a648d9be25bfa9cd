# Synthetic, after Beaver's memory-heavy case: every slot reads 224 MB from HBM, then computes.
version: 1
synthetic:
  cells: 13
  read_mb: 17.2
  median_us: 350
  median_sms: 56
