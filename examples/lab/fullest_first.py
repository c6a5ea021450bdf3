"""An allocator of your own, composed with built-in parts. It knows no domain, so it runs in both.

covey lab run-coordination-study --spec study.yaml --out study
"""

from covey.lab import AllocationDecision, EDFScheduler, PIBTRouter, compose_kernel


class FullestFirst:
    """The tray with the most items gets the nearest free agent that may work it, and so on."""

    def reset(self, seed, policy, scale_config):
        self.trays = scale_config["trays"]

    def allocate(self, context):
        # An allocator sits at the hub, so these are the agents' reports and the hub's replica.
        free = {name: me for name, me in context.obs.items() if not me["load"]}
        replicas = {me["site"]: me["trays"] for me in free.values()}
        owned = {}
        for site, replica in replicas.items():
            for number in (-replica[:, 0]).argsort(kind="stable"):
                tray, (count, _, _, free_at, _) = self.trays[number], replica[number]
                if not count or free_at > context.t:
                    continue
                walks = {
                    name: me["distances"][number]
                    for name, me in free.items()
                    if me["site"] == site and name not in owned and may_work(me, tray)
                }
                if walks:
                    owned[min(walks, key=walks.get)] = [tray["name"]]
        return AllocationDecision(owned, {"assigned": len(owned)})


def may_work(me, tray):
    return tray["role"] & me["roles"] and tray["needs_token"] <= me["token"]


def method():
    return compose_kernel(FullestFirst(), EDFScheduler(), PIBTRouter(), "fullest_first")
