"""The server behind `covey serve` and `covey.serve.app`.

A request goes through `routes` (which route), `guard` (who is asking), a protocol (`api`, `chat`,
`a2a_agent` or `console`), `access` (what they may do) and `runs` (doing it). `drives` has the runs
that are active in this process, and `server` starts and stops the background jobs: `takeover`,
`expiry`, `announcing`, and the `*_source` readers with their `inbox`.
"""
