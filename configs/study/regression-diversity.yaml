title: Does the diversity regulariser help regression? The exact KL divergence on a 1-D task
group: beyond
question: Does the diversity regulariser help regression?
base: [experiment=regression, data=branching_curve, regulariser=spread]
seeds: {smoke: 1, quick: 3, standard: 16, paper: 16}
planned: {standard: 16, paper: 16}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 2e-9, overrides: [beta=2e-9]}
  - {name: β = 1e-8, overrides: [beta=1e-8]}

placebo: EBM

columns:
  - {name: KL divergence, metric: kl_divergence}
  - {name: Coverage, metric: coverage_90}
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

# These claims are ours. We know of no published figure for them.
claims:
  - {row: β = 2e-9, baseline: EBM, column: KL divergence, by: 0, margin: 0.004}
  - {row: β = 1e-8, baseline: EBM, column: KL divergence, by: 0, margin: 0.004}

labels: {coverage_90: Coverage}

contrasts: {row: EBM, columns: [Diversity ϑ]}

notes:
  - >-
    The task is the first of Gustafsson, Danelljan and Schön (2022), and each seed draws its own 2,000 points. The model
    is our default ensemble, trained by its exact likelihood, and not their network or their noise-contrastive loss.
  - >-
    β = 1e-8, the margin and the 16 seeds were fixed beforehand, from two pilot runs on another seed. At β = 9e-9 the
    regulariser had 0.6% of the loss's gradient, and at 9e-8 training diverged. The margin is a tenth of the pilot's KL
    divergence. The row β = 2e-9 was added when seed 0 diverged at 1e-8, before any KL divergence of the study was read.
