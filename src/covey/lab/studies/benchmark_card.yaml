# Every method that does not learn. With no `injections`, a study takes them all at 0.2.
study_id: Benchmark card
seed_base: 42
episodes_per_cell: 5
scales:
  - {name: preset, values: [medium_stress_signed_bus]}
  - {name: horizon_steps, values: [720]}
methods:
  - kernel_centralized_edf
  - kernel_whca
  - kernel_scheduler_or
  - kernel_scheduler_or_whca
  - kernel_auction_edf
  - kernel_auction_whca
  - kernel_auction_whca_shielded
  - kernel_pibt
  - centralized_planner
  - hierarchical_hub_rr
  - hierarchical_hub_local
  - market_auction
  - gossip_consensus
  - consensus_paxos_lite
  - ripple_effect
  - swarm_reactive
  - swarm_stigmergy_priority
  - llm_constrained
  - llm_repair_over_kernel_whca
  - llm_auction_bidder
  - llm_central_planner_debate
  - llm_central_planner_agentic
  - noop
  - random
