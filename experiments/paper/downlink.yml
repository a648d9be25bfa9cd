# Synthetic: 52 cells in every slot, for 375 µs. The bytes and the SMs are our choice.
version: 1
deadline_us: 375
synthetic: {cells: 52, read_mb: 2, median_us: 260, median_sms: 72}
