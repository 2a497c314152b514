# A table with labelled outliers, for experiment=tabular. See docs/tabular.md.
_target_: ebmlab.data.OutlierTable
name: cardio  # or annthyroid, fault, ionosphere, magic_gamma, pageblocks, satellite, vowels or wilt
