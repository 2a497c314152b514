# These demonstrations come from a scripted controller, not from people. They need the control extra.
_target_: ebmlab.data.ScriptedReacher
demonstrations: 64
validation_episodes: 25
test_episodes: 50
split_seed: 0
