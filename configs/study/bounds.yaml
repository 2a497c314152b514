title: The measured generalisation gap and the bounds of Laakom et al., on synthetic tasks
group: papers
question: How tight are the generalisation bounds? (Laakom et al., Theorems 1 to 4)
base: [experiment=bounds]
seeds: {smoke: 1, quick: 3, standard: 5, paper: 10}

rows:
  - {name: Squared (Theorem 1), overrides: [energy=joint_squared, data=synthetic_regression]}
  - {name: Absolute (Theorem 2), overrides: [energy=joint_absolute, data=synthetic_regression]}
  - {name: Classification (Theorem 3), overrides: [energy=joint_classification, data=synthetic_classification]}
  - {name: Implicit (Theorem 4), overrides: [energy=joint_implicit, data=synthetic_implicit]}

columns:
  - {name: Error, metric: error}
  - {name: Trivial error, metric: trivial_error}
  - {name: Gap, metric: gap}
  - {name: Bound, metric: bound}
  - {name: Bound (β=3e-7), metric: bound, overrides: [beta=3e-7]}
  - {name: Bound (β=1e-6), metric: bound, overrides: [beta=1e-6]}
  - {name: Bound (β=3e-6), metric: bound, overrides: [beta=3e-6]}
  - {name: Bound (β=1e-5), metric: bound, overrides: [beta=1e-5]}
  - {name: Bound (m=32), metric: bound, overrides: [data.samples=32]}
  - {name: Bound (m=2048), metric: bound, overrides: [data.samples=2048]}
  - {name: Bound (m=16384), metric: bound, overrides: [data.samples=16384]}
  - {name: Vacuous (m=16384), metric: vacuous, overrides: [data.samples=16384]}

figures:
  - kind: sweep
    name: diversity
    title: As β raises ϑ, with 256 training examples
    columns: [Bound, Bound (β=3e-7), Bound (β=1e-6), Bound (β=3e-6), Bound (β=1e-5)]
    against: diversity
    x_label: ϑ
    panels: [[gap, bound], [bound, bound_without_diversity], [gap], [error, trivial_error]]
  - kind: sweep
    name: samples
    title: As the training set grows, at β = 0
    columns: [Bound (m=32), Bound, Bound (m=2048), Bound (m=16384)]
    against: data.samples
    x_label: Training examples m
    panels: [[gap, bound, bound_upper], [rademacher, rademacher_upper], [vacuous], [error, trivial_error]]

notes:
  - >-
    The paper measures none of its bounds, so there is no figure to match and no claim. Unless a column says
    otherwise, β = 0 and there are m = 256 training examples. Each seed draws its own sample.
  - >-
    The gap is the mean test energy less the mean training energy. The error is the share of wrong labels,
    or the mean distance to the nearest right answer; the trivial error is that of the best constant.
  - >-
    Each bound is the theorem as stated, at τ = ${evaluation.tau} and δ = ${evaluation.delta}, with ϑ at its
    lower confidence bound. docs/bounds.md lists where the statements fall short.
