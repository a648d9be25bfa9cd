# Synthetic: `memory`, swinging between 1 and 13 cells.
version: 1
synthetic:
  cells: 13
  read_mb: 17.2
  median_us: 350
  median_sms: 56
  swing: {min_cells: 1, min_dwell_ms: 10, max_dwell_ms: 1000, notice_ms: 100}
