step_s: 10
on_time_s: 3600
door_open_steps: 6
door_alarm_steps: 30
# Schedulers aim at due_s. The on-time rate holds every specimen to on_time_s.
priorities:
  STAT: {share: 0.1, due_s: 1800}
  URGENT: {share: 0.2, due_s: 2700}
  ROUTINE: {share: 0.7, due_s: 3600}
biohazard_rate: 0.03
qc_failure_rate: 0.03
critical_rate: 0.03
# A run takes up to `batch` tubes, and lasts fixed_s plus a time in per_tube_s for each.
stations:
  reception: {role: ROLE_RECEPTION, batch: 10, fixed_s: 10, per_tube_s: [0, 0]}
  centrifuge: {role: ROLE_ANALYTICS, batch: 60, fixed_s: 720, per_tube_s: [0, 0]}
  aliquoter: {role: ROLE_ANALYTICS, batch: 20, fixed_s: 0, per_tube_s: [5, 5]}
  analyser: {role: ROLE_ANALYTICS, batch: 4, fixed_s: 0, per_tube_s: [30, 75]}
  containment: {role: ROLE_ANALYTICS, batch: 4, fixed_s: 0, per_tube_s: [30, 75]}
  qc: {role: ROLE_QC, batch: 10, fixed_s: 10, per_tube_s: [0, 0]}
