title: "Table 1 on the paper's scale: FID in Inception's class probabilities"
group: controls
question: Is the gain in Table 1 larger than the sampling noise of its metric?
base:
  - experiment=mnist
  - evaluation.extractor='${by_budget:inception_timm_ignite,{smoke:digits}}'
  - evaluation.samples='${by_budget:256,{smoke:80}}'
  - evaluation.held_out='${by_budget:256,{smoke:80}}'
  - evaluation.long_samples=null
  - evaluation.floor_draws='${by_budget:20,{smoke:2}}'
seeds: {smoke: 1, quick: 3, standard: 3, paper: 3}

rows:
  - {name: EBM, overrides: [beta=0]}
  - {name: "EBM, other chains", overrides: [beta=0, evaluation.seed=1000]}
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
  - name: The floor's SD
    metric: fid_${evaluation.extractor}_floor_sd

published:
  source: Laakom et al., On Feature Diversity in Energy-Based Models, arXiv 2306.01489, Table 1
  values:
    EBM: {FID: [0.01085, 0.00037]}
    β = 1e-11: {FID: [0.01071, 0.00040]}
    β = 1e-12: {FID: [0.01040, 0.00034]}
    β = 1e-13: {FID: [0.00985, 0.00058]}
  metrics: {FID: [fid_inception_softmax, fid_inception_timm_softmax, fid_inception_timm_ignite]}

claims:
  - row: β = 1e-13
    baseline: EBM
    column: FID
    by: 9.2
    relative: true
    paper_metrics: [fid_inception_softmax, fid_inception_timm_softmax, fid_inception_timm_ignite]

notes:
  - >-
    The paper names neither its extractor nor its count. We infer class probabilities, as pytorch-ignite
    computes them, from the size of its figures; 256 is the tutorial's validation batch.
  - >-
    The floor is what a perfect generator would score, and its SD is over disjoint sets of real images: the
    metric's own noise at this count. "Other chains" scores the EBM's weights again, from other noise.
