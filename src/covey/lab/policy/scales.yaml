# arrival_rate is specimens a step at each site. rack_size is how many tubes a runner carries.
small_smoke:
  {floor: clinic, num_agents: 4, num_sites: 1, horizon_steps: 1200, arrival_rate: 0.09, rack_size: 4}
small_8:
  {floor: clinic, num_agents: 8, num_sites: 1, horizon_steps: 1200, arrival_rate: 0.17, rack_size: 4}
medium_stress_signed_bus:
  {floor: hospital, num_agents: 75, num_sites: 2, horizon_steps: 1440, arrival_rate: 0.38,
   rack_size: 4, strict_signatures: true, signed_bus: true}
corridor_heavy:
  {floor: hospital, num_agents: 200, num_sites: 2, horizon_steps: 1440, arrival_rate: 0.85,
   rack_size: 4}
campus:
  {floor: hospital, num_agents: 2000, num_sites: 20, horizon_steps: 1440, arrival_rate: 0.85,
   rack_size: 4}
