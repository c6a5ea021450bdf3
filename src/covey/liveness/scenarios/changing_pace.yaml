description: A peer slows to a quarter of its pace for good, with an outage before and after.
duration: 12000
latency: 0.1
probes: 3
max_detection: 180
settings:
  fixed_timeout: {timeout: 16}
peers:
  - name: tiring
    heartbeats:
      - {uniform: [10, 20]}
      - {uniform: [40, 80], start: 4000}
    outages: [[2000, 2300], [10000, 10300]]
  - name: steady
