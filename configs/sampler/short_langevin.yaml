defaults:
  - langevin

steps: 12
step_size: 50
