# A baseline is a method with fixed knobs, under a name that can be cited and played like a method's.
# The official one is what a study holds the others against, unless its spec names another.
kernel_scheduler_or_v0: {method: kernel_scheduler_or, official: true}
kernel_whca_v0: {method: kernel_whca}
market_auction_v0: {method: market_auction}
hierarchical_hub_rr_v0: {method: hierarchical_hub_rr}
consensus_paxos_lite_v0: {method: consensus_paxos_lite}
swarm_stigmergy_priority_v0: {method: swarm_stigmergy_priority}
