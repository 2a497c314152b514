title: The parts of recipe=stable on the Swiss roll, by exact likelihood
group: beyond
question: What does each part of the stable recipe add, by exact likelihood?
base: [experiment=toy]
seeds: {smoke: 1, quick: 3, standard: 10, paper: 10}

rows:
  - {name: Contrastive divergence}
  - name: Multiscale, no contrast
    overrides: [loss=multiscale_plane, sampler.steps=8, experiment.chains_from=0.5, loss.contrast=0]
  - name: Multiscale
    overrides: [loss=multiscale_plane, sampler.steps=8, experiment.chains_from=0.5]
  - name: Multiscale, U-Net energy
    overrides:
      - loss=multiscale_plane
      - sampler.steps=8
      - experiment.chains_from=0.5
      - energy=unet
      - energy.width=8
      - energy.blur=0.5
      - experiment.learning_rate=4e-3

columns:
  - {name: Log-likelihood, metric: log_likelihood}
  - {name: Short of the true density, metric: likelihood_gap}
  - {name: JS distance, metric: js_distance}

contrasts: {row: Contrastive divergence, columns: [Log-likelihood]}

figures:
  - {kind: fields, name: densities, field: density, reference: truth, title: Kernel density estimates, label: density}

notes:
  - >-
    In two dimensions an energy cannot tell how noisy a point is, so the multiscale loss learns a mixture of
    blurs. On points, the U-Net is only its dense layers.
