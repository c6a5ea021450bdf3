# token_share of a role's holders, and at least one if it is above 0, have the door token.
roles:
  ROLE_RUNNER: {share: 0.50, token_share: 0.4, actions: [TICK, QUEUE_RUN, MOVE, OPEN_DOOR]}
  ROLE_ANALYTICS: {share: 0.25, token_share: 0.4, actions: [START_RUN, MOVE, OPEN_DOOR]}
  ROLE_RECEPTION: {share: 0.15, token_share: 0, actions: [TICK, MOVE]}
  ROLE_QC: {share: 0.05, token_share: 0, actions: [TICK, MOVE]}
  ROLE_SUPERVISOR: {share: 0.05, token_share: 1, actions: [TICK, MOVE, OPEN_DOOR]}
# A site with fewer agents than this hands out these sets of roles in turn.
small_team_below: 20
small_team:
  - [ROLE_RUNNER, ROLE_RECEPTION]
  - [ROLE_RUNNER, ROLE_ANALYTICS]
  - [ROLE_RUNNER, ROLE_QC, ROLE_SUPERVISOR]
  - [ROLE_RUNNER, ROLE_ANALYTICS]
