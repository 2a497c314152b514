title: "Table 1 of Laakom et al.: image generation"
group: papers
question: Does the diversity regulariser improve MNIST samples? (Laakom et al., Table 1)
base: [experiment=mnist]
seeds: {smoke: 2, quick: 3, standard: 3, paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: β = 1e-11, overrides: [beta=1e-11]}
  - {name: β = 1e-12, overrides: [beta=1e-12]}
  - {name: β = 1e-13, overrides: [beta=1e-13]}

placebo: EBM

columns:
  - name: FID
    label: FID (${evaluation.extractor})
    metric: fid_${evaluation.extractor}
  - name: Buffer FID
    metric: fid_${evaluation.extractor}_buffer
  - name: Floor FID
    metric: fid_${evaluation.extractor}_floor
    page_only: true
  - {name: NLL, metric: nll, page_only: true}
  - {name: Diversity ϑ, metric: diversity}
  - {name: Gradient ratio, metric: gradient_ratio}

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 1
  values:
    EBM: {FID: [0.01085, 0.00037], NLL: [0.71124, 0.01901]}
    β = 1e-11: {FID: [0.01071, 0.00040], NLL: [0.71089, 0.01106]}
    β = 1e-12: {FID: [0.01040, 0.00034], NLL: [0.71052, 0.01118]}
    β = 1e-13: {FID: [0.00985, 0.00058], NLL: [0.71076, 0.01105]}
  metrics: {FID: [fid_inception_softmax, fid_inception_timm_softmax, fid_inception_timm_ignite], NLL: []}

claims:
  - row: β = 1e-13
    baseline: EBM
    column: FID
    by: 9.2
    relative: true
    paper_metrics: [fid_inception, fid_inception_softmax, fid_inception_timm_softmax, fid_inception_timm_ignite]

figures:
  - {kind: images, name: samples, image: samples, title: Samples from fresh chains}
  - kind: images
    name: chains
    image: chains
    title: Langevin chains from noise, as in the paper's Figures 3 and 5
    x_label: Langevin step
  - {kind: curves, name: curves, title: Training, curves: [loss, validation_gap, diversity, gradient_ratio]}

notes:
  - >-
    Lower FID is better. The gradient ratio is the regulariser's gradient over the loss's, as a median over
    training: float32 rounds away what is below about 1e-7.
  - >-
    The paper names no extractor for its FID. Of ours, only Inception's class probabilities give distances
    near its 0.01.
  - >-
    The paper does not define its NLL. Ours is the held-out log loss of telling real from generated
    images by their energy. It sits near ln 2 = 0.693 for any balanced model, so it gets no verdict.
