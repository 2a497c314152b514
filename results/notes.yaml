# These notes hold only for the published runs, so they are not in the study's own file.
# `make results` adds them to the page of that study and budget. Revise them when its runs are replaced.

table1-literal-standard:
  - >-
    At β = 1e-11, one seed diverges, one ends at an FID of 911, and the third doubles ϑ. At β = 1e-13, dataset_sum
    moves the weights about 100 times as far as the placebo does, and batch_sum about as far as the placebo.

table1-scale-quick:
  - >-
    The paper's four figures lie within one SD of the floor. Its seeds spread far less than the floor does, so it
    may have scored more images than we inferred.
  - >-
    β = 1e-13 cannot act here, so its apparent gain of 7% [-27, +41] is noise. The placebo gains 10%, and drawing
    other chains from the same weights gains 12%.

figure2-quick:
  - Our mean effect matches the claimed one only by chance, as the width of its interval shows.

table2-standard:
  - These runs take an eighth of the full number of steps, or a twentieth on boundary-aware CIFAR-10.

table2-cell-paper:
  - >-
    Five of the six pairs favour β = 1e-12, but the fresh seeds of table2-confirmation do not confirm that. ϑ is
    higher with β in five pairs, and by 3% on average over all six.
  - The pair of seed 1 ran on two kinds of processor, so it also differs in rounding.

table2-confirmation-paper:
  - Two of the six pairs favour β = 1e-12. The placebo changes the accuracy by -6.7 points in one seed.
  - >-
    ϑ rises with β in all six pairs, but by anything from 2 to 194. Its interval includes zero, so it does not meet
    the rule for confirming the paper's mechanism.

cifar10-protocol-paper:
  - >-
    The true gap between the rows may be smaller. At 2,000 steps these three seeds are among the four worst of the
    twelve in table2-cell and table2-confirmation, whose mean is 35.9 ± 0.8.

cifar10-readings-standard:
  - >-
    A task has 250 steps here, so a definition that survives may still diverge later. With a batch mean on the
    default features, ϑ moves from 91 by +0.4 [-1.2, +1.9], which is a paired t interval from the single seeds.

recipes-standard:
  - recipe=stable was tuned on validation images with the model of seed 0.
  - >-
    1.3% of the samples of recipe=stable are suspected copies of training images, which is about the test's
    false-alarm rate of 1%.
  - The runs were trained at the commit that is named below, and scored at f2fed174c3.

recipes-colour-standard:
  - recipe=stable_colour was tuned on validation images, with seed 0.
  - The columns at 1× and 10× are on 512 samples.
  - >-
    The runs come from three commits. At the commit of seed 0, the loss does not leave out chains that run away,
    and without that guard seed 1 diverges. The other differences between the commits do not touch training.

continual-baselines-standard:
  - >-
    On CIFAR-100, the five softmax rows use one trunk and the EBM another. Both were pretrained with the same
    settings and seed, on different processors. They score 72.95% and 73.09% on CIFAR-10, and only the EBM's has
    its record here.

backbones-standard:
  - The runs' times leave out their shared features, which took 57 core-minutes.

table2-claims-paper:
  - >-
    By `ebmlab plan`, three pairs detect a gain of 11 points on aware CIFAR-10 with 80% power, and of 18 on agnostic
    CIFAR-10. They have a chance of 6% and 5% of detecting the claimed gains, which need 31 and 53 pairs in a new
    plan. Those counts are rough, as the spread is from these three pairs. The verdicts' counts are for deciding a
    claim if the true effect is the measured one.
  - >-
    The CIFAR-100 baselines use the trunk and batch norm that the page of table2-baseline describes. The paper
    budget has since changed both, so the missing runs cannot be paired with them.
  - The runs shared their cores with other work, so the total time overstates their cost.

table2-baseline-paper:
  - >-
    Aware CIFAR-10 is no independent check. Its 5,000 steps a task were chosen because they match the paper, and
    these seeds give the same accuracies as those of cifar10-protocol, on which that choice was made.
  - >-
    Agnostic CIFAR-10 misses by the rule, as it is 2.5 points too high. We found no difference from Li et al.'s code
    (commit 0450d69). The tasks' shares of a batch agree at all 19,500 steps. From the same weights, batches and
    negatives, the losses agree within 0.0001 over 30 steps of Adam. With the weights of seed 0, their network
    gives our accuracy. They report 49.47 ± 1.25 themselves, which our runs do not differ from beyond noise.
  - >-
    Agnostic CIFAR-100 misses too, as it is 2.1 points too low. Aware CIFAR-100 is 1.0 too low, which is no miss.
    These runs differ from Li et al.'s in their trunk and in its batch norm, which is in evaluation mode. All seeds
    share that trunk, so the SEM leaves out its variation.
  - >-
    We repeated seed 0 of agnostic CIFAR-100, which scores 32.85 here, twice at the same commit. With batch norm in
    training mode it scores 33.17, and with Li et al.'s trunk file as well it scores 34.63. These are single runs, whose
    records are not published because the second needs their file. The paper budget now uses training mode, and a
    pretraining recipe that is inferred from that file, so it no longer gives this table's CIFAR-100 columns.
  - >-
    The CIFAR-100 runs shared two cores between up to six of them, so the total time overstates their cost. The
    manual's page on performance has their processor time.
