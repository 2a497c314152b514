defaults:
  - swiss_roll
