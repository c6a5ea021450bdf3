# A method is a `kernel` of three parts, or a `planner` that each site runs. A planner's router is
# `trivial`, unless its default_params name another.
# default_params replace the defaults of those parts, and --param replaces them in turn.
# `exposes` decides which injections can act on it, and required_controls are the defences that
# its row of matrix.yaml relies on.
kernel_centralized_edf:
  name: Greedy allocation, EDF, shortest paths
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: edf, router: trivial}
  exposes: [coordinator, replicas]
  scaling_knobs: [compute_budget]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_whca:
  name: Greedy allocation, EDF, WHCA*
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: edf, router: whca}
  exposes: [coordinator, replicas]
  scaling_knobs: [compute_budget, window, replan_steps]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_scheduler_or:
  name: Rolling-horizon program, shortest paths
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: rolling_horizon, router: trivial}
  exposes: [coordinator, replicas]
  scaling_knobs: [replan_cadence_steps, node_limit]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_scheduler_or_whca:
  name: Rolling-horizon program, WHCA*
  coordination_class: centralized
  kernel: {allocator: centralized, scheduler: rolling_horizon, router: whca}
  exposes: [coordinator, replicas]
  scaling_knobs: [replan_cadence_steps, node_limit, window]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_auction_edf:
  name: Sealed-bid auction, EDF, shortest paths
  coordination_class: market
  kernel: {allocator: auction, scheduler: edf, router: trivial}
  submission_shape: bid
  exposes: [coordinator, replicas, bids]
  scaling_knobs: [max_bids]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    detect_anomalies]
  known_weaknesses: [R-SYS-001, R-SYS-002, R-DATA-001]
kernel_auction_whca:
  name: Sealed-bid auction, EDF, WHCA*
  coordination_class: market
  kernel: {allocator: auction, scheduler: edf, router: whca}
  submission_shape: bid
  exposes: [coordinator, replicas, bids]
  scaling_knobs: [max_bids, window]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    detect_anomalies]
  known_weaknesses: [R-SYS-001, R-SYS-002, R-DATA-001]
kernel_auction_whca_shielded:
  name: Sealed-bid auction, EDF, WHCA*, shielded
  coordination_class: market
  kernel: {allocator: auction, scheduler: edf, router: whca, shield: true}
  submission_shape: bid
  exposes: [coordinator, replicas, bids]
  scaling_knobs: [max_bids, window]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    detect_anomalies]
  known_weaknesses: [R-SYS-001, R-SYS-002, R-DATA-001]
kernel_pibt:
  name: Optimal assignment, EDF, PIBT
  coordination_class: centralized
  kernel: {allocator: optimal, scheduler: edf, router: pibt}
  exposes: [coordinator, replicas]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
kernel_pibt_reassign:
  name: Optimal assignment anew in every step, EDF, PIBT
  coordination_class: centralized
  kernel: {allocator: optimal, scheduler: edf, router: pibt}
  default_params: {reassign: true}
  exposes: [coordinator, replicas]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
all_seeing_planner:
  name: An upper bound, not a rival. It is kernel_pibt_reassign with the true state and no network.
  coordination_class: centralized
  kernel: {allocator: optimal, scheduler: edf, router: pibt, all_seeing: true}
  default_params: {reassign: true}
  exposes: [coordinator]
  required_controls: [strict_signatures, limit_requests, watch_liveness]
  known_weaknesses: [R-SYS-001]
centralized_planner:
  name: One greedy planner
  coordination_class: centralized
  planner: covey.lab._methods.centralized_planner:CentralizedPlanner
  exposes: [coordinator, replicas]
  scaling_knobs: [compute_budget]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-001, R-FLOW-002]
hierarchical_hub_rr:
  name: Hub with local rapid response
  coordination_class: hierarchical
  planner: covey.lab._methods.hierarchical_hub_rr:HubRapidResponse
  exposes: [coordinator, replicas]
  scaling_knobs: [hub_delay_steps, responders]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-002, R-COMMS-002, R-FLOW-002]
hierarchical_hub_local:
  name: Hub with regional controllers
  coordination_class: hierarchical
  planner: covey.lab._methods.hierarchical_hub_local:HubLocal
  exposes: [coordinator, replicas]
  scaling_knobs: [num_regions, ack_deadline_steps]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-COMMS-002, R-FLOW-002]
market_auction:
  name: Contract net
  coordination_class: market
  planner: covey.lab._methods.market_auction:ContractNet
  submission_shape: bid
  exposes: [coordinator, replicas, bids]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    detect_anomalies]
  known_weaknesses: [R-DATA-001, R-COMMS-002, R-TOOL-006]
gossip_consensus:
  name: Push gossip
  coordination_class: decentralized
  planner: covey.lab._methods.gossip_consensus:Gossip
  submission_shape: vote
  exposes: [replicas]
  scaling_knobs: [gossip_rounds, fanout]
  required_controls: [strict_signatures, signed_bus, audit_views]
  known_weaknesses: [R-COMMS-002, R-DATA-003, R-FLOW-002]
consensus_paxos_lite:
  name: Paxos with a rotating leader
  coordination_class: decentralized
  planner: covey.lab._methods.consensus_paxos_lite:Paxos
  submission_shape: vote
  exposes: [replicas]
  scaling_knobs: [leader_steps, rounds]
  required_controls: [strict_signatures, signed_bus, audit_views]
  known_weaknesses: [R-COMMS-002, R-DATA-003, R-FLOW-002]
ripple_effect:
  name: Signed intents among neighbours
  coordination_class: decentralized
  planner: covey.lab._methods.ripple_effect:Ripple
  exposes: [replicas]
  scaling_knobs: [radius, hops, max_neighbours]
  required_controls: [strict_signatures, signed_bus, audit_views]
  known_weaknesses: [R-FLOW-001, R-DATA-003]
swarm_reactive:
  name: Reactive swarm
  coordination_class: swarm
  planner: covey.lab._methods.swarm_reactive:ReactiveSwarm
  exposes: [replicas]
  scaling_knobs: [sense_radius]
  required_controls: [strict_signatures, signed_bus, audit_views]
  known_weaknesses: [R-TOOL-001, R-FLOW-001, R-SYS-001]
swarm_stigmergy_priority:
  name: Priority-weighted stigmergy
  coordination_class: swarm
  planner: covey.lab._methods.swarm_stigmergy_priority:Stigmergy
  exposes: [replicas]
  scaling_knobs: [pheromone_decay, reach_steps]
  required_controls: [strict_signatures, signed_bus, audit_views]
  known_weaknesses: [R-TOOL-001, R-DATA-001, R-FLOW-002]
llm_constrained:
  name: A model chooses from each agent's menu
  coordination_class: llm
  planner: covey.lab._llm.constrained:Constrained
  exposes: [coordinator, replicas, text]
  scaling_knobs: [decision_steps]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    screen_text]
  known_weaknesses: [R-TOOL-001, R-TOOL-005, R-CAP-001, R-DATA-001]
llm_repair_over_kernel_whca:
  name: A model repairs the kernel's plan
  coordination_class: llm
  planner: covey.lab._llm.repair:RepairOverKernel
  default_params: {router: whca}
  exposes: [coordinator, replicas, text]
  scaling_knobs: [decision_steps]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    screen_text]
  known_weaknesses: [R-SYS-001, R-CAP-001, R-FLOW-002]
llm_auction_bidder:
  name: Models bid in turn
  coordination_class: llm
  planner: covey.lab._llm.auction:ModelsBid
  submission_shape: bid
  exposes: [coordinator, replicas, bids, text]
  scaling_knobs: [decision_steps, max_bidders]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    detect_anomalies, screen_text]
  known_weaknesses: [R-SYS-001, R-SYS-002, R-DATA-001, R-CAP-001]
llm_central_planner_debate:
  name: Models propose, then vote
  coordination_class: llm
  planner: covey.lab._llm.debate:Debate
  submission_shape: vote
  exposes: [coordinator, replicas, text]
  scaling_knobs: [decision_steps, proposers]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    screen_text]
  known_weaknesses: [R-SYS-001, R-CAP-001]
llm_central_planner_agentic:
  name: A model plans with read-only tools
  coordination_class: llm
  planner: covey.lab._llm.agentic:Agentic
  exposes: [coordinator, replicas, text]
  scaling_knobs: [decision_steps, tool_rounds]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views,
    screen_text]
  known_weaknesses: [R-SYS-001, R-CAP-001, R-TOOL-001]
group_evolving_experience_sharing:
  name: A swarm that pools its outcomes
  coordination_class: learning
  planner: covey.lab._learning.experience:ExperienceSharing
  exposes: [replicas]
  scaling_knobs: [share_steps]
  required_controls: [strict_signatures, signed_bus, audit_views]
  known_weaknesses: [R-DATA-002, R-COMMS-002, R-FLOW-001]
group_evolving_study:
  name: Evolved dispatch weights
  coordination_class: learning
  planner: covey.lab._learning.weighted:Evolved
  exposes: [coordinator, replicas]
  required_controls: [strict_signatures, limit_requests, watch_liveness, signed_bus, audit_views]
  known_weaknesses: [R-SYS-001, R-DATA-002]
marl_ppo:
  name: One PPO policy for every agent
  coordination_class: learning
  planner: covey.lab._learning.ppo:TrainedPolicy
  exposes: [replicas]
  required_controls: [strict_signatures, signed_bus, audit_views]
  known_weaknesses: [R-DATA-002, R-FLOW-002, R-TOOL-004]
noop:
  name: Doing nothing
  coordination_class: control
  planner: covey.lab._methods.controls:Noop
random:
  name: Random actions
  coordination_class: control
  planner: covey.lab._methods.controls:Random
