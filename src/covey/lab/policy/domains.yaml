# A domain is a flow of items through stages. Items arrive in the first tray of the first stage.
#   mark      the letter that draws one of the stage's stations on a floor
#   trays     [out] for a store, or else the first of: in, out, biohazard_out, notices
#   action    what starts the work in the `in` tray
#   leads_to  the stage to which carriers take what is in the `out` tray
#   releases  finished items leave here, except failed checks (out) and critical results (notices)
#   on_a_map  how many of its stations are placed on a MovingAI map, or fewer if it is small
# `devices` is the stage that num_devices counts. `floor` and `scales` change the named scales of
# scales.yaml when they are run in this domain.

# Its process and roles are process.yaml and roles.yaml.
hospital_lab:
  setting: a hospital lab
  items: specimens
  floor: hospital
  carrier: ROLE_RUNNER
  supervisor: ROLE_SUPERVISOR
  hazard_stage: containment
  devices: analyser
  stages:
    reception: {mark: R, trays: [in, out], action: TICK, leads_to: centrifuge, on_a_map: 2}
    centrifuge: {mark: C, trays: [in, out], leads_to: aliquoter, on_a_map: 4}
    aliquoter: {mark: L, trays: [in, out, biohazard_out], leads_to: analyser, on_a_map: 2}
    analyser: {mark: A, trays: [in, out], leads_to: qc, on_a_map: 8}
    containment: {mark: B, trays: [in, out], leads_to: qc, on_a_map: 2}
    qc: {mark: Q, trays: [in, out, biohazard_out, notices], action: TICK, leads_to: analyser,
         releases: true, on_a_map: 2}

warehouse:
  setting: a warehouse
  items: orders
  floor: depot
  carrier: ROLE_PICKER
  devices: packing
  stages:
    shelf: {mark: S, trays: [out], leads_to: packing, on_a_map: 36}
    packing: {mark: P, trays: [in], releases: true, on_a_map: 8}
  process:
    step_s: 2
    on_time_s: 600
    priorities:
      STAT: {share: 0.1, due_s: 200}
      URGENT: {share: 0.2, due_s: 400}
      ROUTINE: {share: 0.7, due_s: 600}
    stations:
      packing: {role: ROLE_PACKER, batch: 8, fixed_s: 2, per_tube_s: [1, 2]}
  roles:
    roles:
      ROLE_PICKER: {share: 0.8, token_share: 0, actions: [TICK, QUEUE_RUN, MOVE]}
      ROLE_PACKER: {share: 0.2, token_share: 0, actions: [START_RUN, MOVE]}
    small_team_below: 5
    small_team: [[ROLE_PICKER, ROLE_PACKER], [ROLE_PICKER]]
  scales:
    small_smoke: {floor: stockroom, arrival_rate: 0.65}
    small_8: {floor: stockroom, arrival_rate: 1.3}
    medium_stress_signed_bus: {arrival_rate: 3.2}
    corridor_heavy: {arrival_rate: 6}
    campus: {arrival_rate: 6}
