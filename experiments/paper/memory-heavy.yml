# Synthetic: 13 cells that read what the paper's vector 28 does, and need 56 SMs for 1.5 ms.
version: 1
deadline_us: 1500
synthetic: {cells: 13, period_slots: 3, read_mb: 17.2, median_us: 1300, median_sms: 56}
