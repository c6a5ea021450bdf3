description: One message in twenty is lost, probes and their answers too.
duration: 20000
loss: 0.05
latency: 0.1
probes: 3
max_detection: 90
settings:
  fixed_timeout: {timeout: 16}
peers:
  - name: flaky
    outages: [[4000, 4200], [9000, 9200], [15000, 15200]]
  - name: steady
