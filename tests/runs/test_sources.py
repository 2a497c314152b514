"""The source files that stand behind each experiment. An edit of any other file trains nothing again."""

import pytest

from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.identity import training_code
from ebmlab.runs.settings import checked_config

# A name that ends with a slash stands for all files in that folder.
EVERY_EXPERIMENT = """
    accel/deferred_checks accel/tf32 data/splits energies experiments/base experiments/trained_rows
    files/arrays files/preprocessing randomness runs/devices runs/fit runs/groups runs/ours/fit spectral
    training/callbacks training/checkpoint_io training/checkpoints training/packages training/parts
    training/resume training/steps
"""
DENSITY = """
    accel/compiled accel/gradient_norms accel/graphs accel/threads conditions diversity experiments/density
    losses sampling/buffer sampling/langevin sampling/langevin_step sampling/limits sampling/native/
"""
GRID = """
    accel/compiled accel/gradient_norms accel/prefetch diversity experiments/structured fenchel_young/
    files/limits learners/grid learners/holdout learners/stacking
"""
ENSEMBLE = """
    accel/gradient_norms data/columns data/scaling diversity experiments/ensemble files/limits
    files/tables/table learners/ensemble
"""
CIFAR = """
    accel/compiled accel/precision accel/prefetch accel/threads continual/ data/cifar data/images
    files/hub files/limits files/npz files/pretrained
"""
SOURCES = {
    "mnist": f"{DENSITY} data/images data/mnist experiments/images",
    "classes": """
        accel/gradient_norms accel/graphs accel/precision conditions data/images data/mnist diversity
        experiments/classes experiments/density experiments/images losses sampling/annealed sampling/buffer
        sampling/langevin_step sampling/limits training/muon unet
    """,
    "swiss_roll": f"{DENSITY} data/points data/synthetic_points experiments/plane",
    "bounds": """
        accel/gradient_norms accel/graphs diversity experiments/bounds
        bounds/complexity bounds/energies bounds/tasks bounds/theorems
    """,
    "multilabel": f"""
        {GRID} experiments/multilabel learners/multilabel_baselines
        data/mulan data/multilabel data/multilabel_tables data/scaling
        files/tables/arff files/tables/names files/tables/table files/text
    """,
    "imitation": f"""
        {GRID} experiments/imitation control data/door data/episodes data/recorded_episodes files/npz
    """,
    "continual": f"{CIFAR} accel/gradient_norms accel/graphs diversity experiments/continual",
    "pretraining": f"{CIFAR} experiments/pretraining",
    "regression": f"""
        {ENSEMBLE} experiments/regression data/branching_curve data/regression
        regression/boosting regression/distribution regression/energy regression/layers
    """,
    "tabular": f"""
        {ENSEMBLE} experiments/tabular data/outlier_tables data/table_coding data/tabular files/npz
        regression/layers tabular/baselines tabular/energy tabular/layers
    """,
}


@pytest.mark.parametrize("experiment", SOURCES)
def test_an_experiment_depends_on_these_files_and_no_others(experiment):
    with search_path(None):
        config = checked_config(plain(compose([f"experiment={experiment}"])))
    expected = {*EVERY_EXPERIMENT.split(), *SOURCES[experiment].split()}
    folders = [name for name in expected if name.endswith("/")]
    files = [name.removeprefix("ebmlab/") for name in training_code(config) if name.startswith("ebmlab/")]
    found = {next(filter(file.startswith, folders), file.removesuffix(".py")) for file in files}
    assert found == expected
