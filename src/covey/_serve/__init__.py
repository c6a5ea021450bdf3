"""Running for months: data sources, their queues, and the timers of sleeptime groups."""
