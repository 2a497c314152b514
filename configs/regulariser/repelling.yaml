_target_: ebmlab.diversity.RepellingTerm
