# A stress load: massive MIMO cells whose UEs all sound in every slot.
version: 1
radio:
  cells: 13
  bandwidth_mhz: 100
  scs_khz: 30
  num_rx: 64
  tdd: U
  prach: {config_index: 159, ports: 4}
  # 4 symbols x 4 combs x 6 cyclic shifts = 96 UEs a slot. B4 leaves only two symbols free, so they overlap it.
  srs: {period_ms: 0.5, prbs: 272, symbols_per_slot: 4, comb: 4, cyclic_shifts: 6, may_overlap_prach: true}
  # Frozen: this many bring the median slot, alone on 56 SMs of an H200, to 350 µs.
  ues: {min: 96, max: 96}
