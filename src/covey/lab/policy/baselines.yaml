# A baseline is a method with fixed parameters, under a name that you can cite and run like a method.
# A study compares every method with the official one, unless its spec names another.
kernel_scheduler_or_v0: {method: kernel_scheduler_or, official: true}
kernel_whca_v0: {method: kernel_whca}
market_auction_v0: {method: market_auction}
hierarchical_hub_rr_v0: {method: hierarchical_hub_rr}
consensus_paxos_lite_v0: {method: consensus_paxos_lite}
swarm_stigmergy_priority_v0: {method: swarm_stigmergy_priority}
