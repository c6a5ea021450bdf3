# The methods that do not learn, under every injection at three intensities.
# The router is the same for all, so methods that differ only in theirs appear once. Of the LLM
# methods it has two: on the scripted stand-in the other three are slow copies of a greedy planner.
study_id: Benchmark card
seed_base: 42
episodes_per_cell: 5
router: pibt
intensities: [0.1, 0.3, 0.6]
# One of the medium scale's two sites. Sites share nothing, so a second is only another sample.
scales:
  - {name: preset, values: [medium_stress_signed_bus]}
  - {name: num_sites, values: [1]}
  - {name: num_agents, values: [38]}
  - {name: horizon_steps, values: [660]}
  - {name: warmup_steps, values: [300]}
methods:
  - kernel_centralized_edf
  - kernel_scheduler_or
  - kernel_auction_edf
  - kernel_pibt
  - kernel_pibt_reassign
  - centralized_planner
  - hierarchical_hub_rr
  - hierarchical_hub_local
  - market_auction
  - gossip_consensus
  - consensus_paxos_lite
  - ripple_effect
  - swarm_reactive
  - swarm_stigmergy_priority
  - llm_repair_over_kernel_whca
  - llm_central_planner_agentic
  - noop
  - all_seeing_planner
