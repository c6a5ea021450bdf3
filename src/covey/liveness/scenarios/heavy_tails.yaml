description: Most heartbeats are on time, and a few are very late.
duration: 20000
latency: 0.1
probes: 3
max_detection: 90
settings:
  fixed_timeout: {timeout: 16}
peers:
  - name: flaky
    heartbeats: [{uniform: [10, 16], tail_scale: 3, tail_shape: 2.5}]
    outages: [[4000, 4200], [9000, 9200], [15000, 15200]]
  - name: steady
    heartbeats: [{uniform: [10, 16], tail_scale: 3, tail_shape: 2.5}]
