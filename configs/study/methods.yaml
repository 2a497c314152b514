title: Samplers and losses on the Swiss roll, by exact likelihood and time
group: beyond
question: Which sampler or loss fits a Swiss roll best, and at what cost?
base: [experiment=toy, "evaluation.ais_levels='${by_budget:200,{smoke:3}}'"]
seeds: {smoke: 1, quick: 3, standard: 10, paper: 10}

rows:
  - {name: "Contrastive, Langevin"}
  - {name: "Contrastive, Langevin, falling step", overrides: [sampler.step_size=0.03, sampler.schedule=geometric]}
  - {name: "Contrastive, MALA", overrides: [sampler=mala]}
  - {name: "Contrastive, HMC", overrides: [sampler=hmc]}
  - {name: "Contrastive, Langevin, spectral norm 1", overrides: [experiment.spectral_norm=true]}
  - {name: "Contrastive, Langevin, spectral norm 4", overrides: [experiment.spectral_norm=4]}
  - {name: Denoising score matching, overrides: [loss=denoising_score_matching]}
  - {name: Energy discrepancy, overrides: [loss=energy_discrepancy]}

columns:
  - {name: Log-likelihood, metric: log_likelihood}
  - {name: JS distance, metric: js_distance}
  - {name: AIS less exact, metric: ais_error}
  - {name: AIS effective chains, metric: ais_ess}
  - {name: Core-seconds, metric: training_core_seconds}

contrasts: {row: "Contrastive, Langevin", columns: [Log-likelihood]}

figures:
  - kind: cost
    name: cost
    title: Likelihood against training time, without spectral norm 1
    rows:
      - Contrastive, Langevin
      - Contrastive, Langevin, falling step
      - Contrastive, MALA
      - Contrastive, HMC
      - Contrastive, Langevin, spectral norm 4
      - Denoising score matching
      - Energy discrepancy
  - {kind: fields, name: densities, field: density, reference: truth, title: Kernel density estimates, label: density}

notes:
  - >-
    All rows share the network, the optimiser and the number of steps, and each sampler takes 24 steps or
    leapfrog steps. No method was tuned beyond its option's defaults. Only Langevin has the native kernel.
