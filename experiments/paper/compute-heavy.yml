# Synthetic: 20 cells that need 72 SMs for 1.5 ms. The paper gives no bytes for its vector 21.
version: 1
deadline_us: 1500
synthetic: {cells: 20, period_slots: 3, read_mb: 2, median_us: 1300, median_sms: 72}
