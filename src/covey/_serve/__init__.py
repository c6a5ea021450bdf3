"""Running for months: HTTP, data sources with their queues, and the timers of sleeptime groups."""
