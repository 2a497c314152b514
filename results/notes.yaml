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
  - >-
    Those trunks were pretrained with 256 images a step at a learning rate of 1e-4. The default recipe takes twice as
    many steps of 128 images at 1e-3, so new runs of those six rows may differ on CIFAR-100.
  - >-
    The quadratic energy's runs are all from the last commit below. In every seed, its final ridge is 0.0056 on
    CIFAR-10 and 0.018 on CIFAR-100.

backbones-standard:
  - The runs' times leave out their shared features, which took 154 core-minutes in bfloat16.

table2-claims-paper:
  - >-
    By `ebmlab plan`, and in the order of the claims, three pairs detect gains of 11, 1.5, 18 and 2.6 points with 80%
    power. They have a chance of 6%, 11%, 5% and 7% of detecting the claimed gains, which need 31, 13, 53 and 23 pairs
    in a new plan. Those counts are rough, as the spread is from these three pairs. The verdicts' counts are for
    deciding a claim if the true effect is the measured one.
  - All CIFAR-10 runs are from the first commit below, and all CIFAR-100 runs from the second, so no cell or pair mixes code.
  - The CIFAR-10 runs shared their cores with other work, so the total time overstates their cost.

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
    On CIFAR-100, these runs use Li et al.'s trunk file, with its batch norm in training mode. Both were adopted
    because the agnostic column missed without them, on these seeds and on test data. With evaluation mode and a trunk
    that was pretrained by the defaults of van de Ven's code, it scores 32.67 ± 0.51, and the aware column 28.02 ± 0.26
    (commit ec6839e45f). The trunk appears to matter more, as training mode alone takes agnostic seed 0 only from
    32.85 to 33.17. No setting was tuned.
  - The CIFAR-10 runs shared their cores with other work, so the total time overstates their cost.
  - All CIFAR-10 runs are from the first commit below, and all CIFAR-100 runs from the second, so no cell mixes code.
