description: One peer is silent from 200 to 320, and another never is. The network is perfect.
duration: 500
warm_up: 100
verdict_every: 3
settings:
  fixed_timeout: {timeout: 16}
peers:
  - name: flaky
    heartbeats: [{uniform: [10, 20]}]
    outages: [[200, 320]]
  - name: steady
    heartbeats: [{uniform: [10, 20]}]
