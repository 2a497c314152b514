_target_: ebmlab.continual.ExperienceReplay
capacity: 2000
