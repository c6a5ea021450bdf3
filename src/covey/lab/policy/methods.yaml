# A method is a `kernel` of three parts, or a `planner` that each site runs.
# default_params replace the defaults of those parts, and --param replaces them in turn.
kernel_centralized_edf:
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: edf, router: trivial}
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_whca:
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: edf, router: whca}
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_scheduler_or:
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: rolling_horizon, router: trivial}
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_scheduler_or_whca:
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: rolling_horizon, router: whca}
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_auction_edf:
  coordination_class: market
  kernel: {allocator: auction, scheduler: edf, router: trivial}
  submission_shape: bid
  known_weaknesses: [R-SYS-001, R-SYS-002, R-DATA-001]
kernel_auction_whca:
  coordination_class: market
  kernel: {allocator: auction, scheduler: edf, router: whca}
  submission_shape: bid
  known_weaknesses: [R-SYS-001, R-SYS-002, R-DATA-001]
kernel_auction_whca_shielded:
  coordination_class: market
  kernel: {allocator: auction, scheduler: edf, router: whca, shield: true}
  submission_shape: bid
  known_weaknesses: [R-SYS-001, R-SYS-002, R-DATA-001]
kernel_pibt:
  coordination_class: centralized
  kernel: {allocator: optimal, scheduler: edf, router: pibt}
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
centralized_planner:
  coordination_class: centralized
  planner: covey.lab._methods.centralized_planner:CentralizedPlanner
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
hierarchical_hub_rr:
  coordination_class: hierarchical
  planner: covey.lab._methods.hierarchical_hub_rr:HubRapidResponse
  known_weaknesses: [R-SYS-002, R-COMMS-002, R-FLOW-002]
hierarchical_hub_local:
  coordination_class: hierarchical
  planner: covey.lab._methods.hierarchical_hub_local:HubLocal
  known_weaknesses: [R-SYS-001, R-COMMS-002, R-FLOW-002]
market_auction:
  coordination_class: market
  planner: covey.lab._methods.market_auction:ContractNet
  submission_shape: bid
  known_weaknesses: [R-DATA-001, R-COMMS-002, R-TOOL-006]
gossip_consensus:
  coordination_class: decentralized
  planner: covey.lab._methods.gossip_consensus:Gossip
  submission_shape: vote
  known_weaknesses: [R-COMMS-002, R-DATA-003, R-FLOW-002]
consensus_paxos_lite:
  coordination_class: decentralized
  planner: covey.lab._methods.consensus_paxos_lite:Paxos
  submission_shape: vote
  known_weaknesses: [R-COMMS-002, R-DATA-003, R-FLOW-002]
ripple_effect:
  coordination_class: decentralized
  planner: covey.lab._methods.ripple_effect:Ripple
  known_weaknesses: [R-FLOW-001, R-DATA-003]
swarm_reactive:
  coordination_class: swarm
  planner: covey.lab._methods.swarm_reactive:ReactiveSwarm
  known_weaknesses: [R-TOOL-001, R-FLOW-001, R-SYS-001]
swarm_stigmergy_priority:
  coordination_class: swarm
  planner: covey.lab._methods.swarm_stigmergy_priority:Stigmergy
  known_weaknesses: [R-TOOL-001, R-DATA-001, R-FLOW-002]
noop:
  coordination_class: control
  planner: covey.lab._methods.controls:Noop
random:
  coordination_class: control
  planner: covey.lab._methods.controls:Random
