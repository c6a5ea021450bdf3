study_id: Fullest first, in both domains
episodes_per_cell: 5
methods: [fullest_first:method, kernel_pibt, gossip_consensus]
router: pibt
injections: [INJ-COMMS-DROP-001]
intensities: [0.1, 0.3, 0.6]
scales:
  - {name: domain_id, values: [hospital_lab, warehouse]}
  - {name: preset, values: [small_8]}
  - {name: horizon_steps, values: [600]}
  - {name: warmup_steps, values: [300]}
