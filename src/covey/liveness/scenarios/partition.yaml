description: A live peer is cut off for a while. Later the observer itself is paused.
duration: 1500
latency: 0.1
probes: 3
observer_pauses: [[900, 1100]]
settings:
  fixed_timeout: {timeout: 16}
peers:
  - name: far
    partitions: [[400, 600]]
  - name: near
