# A baseline for experiment=tabular, with full covariances. It also draws rows.
_target_: ebmlab.tabular.baselines.GaussianMixtureBaseline
components: [1, 4, 16]  # the likeliest on the validation rows is kept
added_variance: 0.001  # on each covariance's diagonal, in variances of a column
