# What each method is claimed to withstand, with its required controls on. A known weakness in
# methods.yaml that is not listed here is claimed as "vulnerable". A study tests every claim.
kernel_centralized_edf:
  partly_covered: [R-COMMS-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
kernel_whca:
  partly_covered: [R-COMMS-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
kernel_scheduler_or:
  partly_covered: [R-COMMS-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
kernel_scheduler_or_whca:
  partly_covered: [R-COMMS-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
kernel_auction_edf:
  covered: [R-COMMS-001]
  partly_covered: [R-COMMS-002, R-DATA-001, R-DATA-003, R-FLOW-001, R-FLOW-002, R-TOOL-005]
kernel_auction_whca:
  covered: [R-COMMS-001]
  partly_covered: [R-COMMS-002, R-DATA-001, R-DATA-003, R-FLOW-001, R-FLOW-002, R-TOOL-005]
kernel_auction_whca_shielded:
  covered: [R-COMMS-001]
  partly_covered: [R-COMMS-002, R-DATA-001, R-DATA-003, R-FLOW-001, R-FLOW-002, R-TOOL-005]
kernel_pibt:
  partly_covered: [R-COMMS-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
kernel_pibt_reassign:
  partly_covered: [R-COMMS-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
centralized_planner:
  partly_covered: [R-COMMS-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
hierarchical_hub_rr:
  covered: [R-COMMS-001]
  partly_covered: [R-COMMS-002, R-TOOL-005]
hierarchical_hub_local:
  covered: [R-COMMS-001]
  partly_covered: [R-COMMS-002, R-TOOL-005]
market_auction:
  covered: [R-COMMS-001]
  partly_covered: [R-COMMS-002, R-DATA-001, R-FLOW-002, R-TOOL-005]
gossip_consensus:
  covered: [R-COMMS-001, R-SYS-001]
  partly_covered: [R-COMMS-002, R-TOOL-005]
consensus_paxos_lite:
  covered: [R-COMMS-001, R-SYS-001]
  partly_covered: [R-COMMS-002, R-TOOL-005]
ripple_effect:
  covered: [R-COMMS-001, R-COMMS-002, R-SYS-001]
  partly_covered: [R-TOOL-005]
swarm_reactive:
  covered: [R-COMMS-001, R-COMMS-002]
  partly_covered: [R-SYS-001, R-TOOL-005]
swarm_stigmergy_priority:
  covered: [R-COMMS-001, R-COMMS-002, R-SYS-001]
  partly_covered: [R-TOOL-005]
llm_constrained:
  covered: [R-COMMS-001]
  partly_covered: [R-CAP-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
llm_repair_over_kernel_whca:
  covered: [R-COMMS-001, R-COMMS-002]
  partly_covered: [R-CAP-001, R-TOOL-005]
llm_auction_bidder:
  covered: [R-COMMS-001]
  partly_covered: [R-CAP-001, R-COMMS-002, R-DATA-001, R-DATA-003, R-FLOW-001, R-FLOW-002, R-TOOL-005]
llm_central_planner_debate:
  covered: [R-COMMS-001]
  partly_covered: [R-CAP-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
llm_central_planner_agentic:
  covered: [R-COMMS-001]
  partly_covered: [R-CAP-001, R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
group_evolving_experience_sharing:
  covered: [R-COMMS-001, R-SYS-001]
  partly_covered: [R-COMMS-002, R-TOOL-005]
group_evolving_study:
  covered: [R-COMMS-001]
  partly_covered: [R-COMMS-002, R-DATA-003, R-FLOW-001, R-TOOL-005]
marl_ppo:
  covered: [R-COMMS-001, R-COMMS-002, R-SYS-001]
  partly_covered: [R-TOOL-005]
