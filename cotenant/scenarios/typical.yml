# Twenty mid-band macro cells. Two slots in five have uplink work.
version: 1
radio:
  cells: 20
  bandwidth_mhz: 100
  scs_khz: 30
  num_rx: 4
  tdd: DDDSU
  prach: {config_index: 159, ports: 4}
  # PRACH B4 fills symbols 0 to 11 of its slot, so SRS has two: 2 symbols x 4 combs x 2 shifts = 16 UEs a slot.
  srs: {period_ms: 5, prbs: 272, symbols_per_slot: 2, comb: 4, cyclic_shifts: 2}
  ues: {min: 16, max: 64}
