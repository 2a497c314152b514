"""A row of a user's data stays on its side of the split, whatever happens to the other rows."""

import hashlib

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from ebmlab.data import EpisodesFile, ImageFile, ImageSet, LabelledImageFile, MultilabelFile, PointsFile
from ebmlab.data.splits import hash_episode, hash_image, hash_rows, held_out_by_content, split_by_content
from ebmlab.errors import InputError

# Each function below saves the examples with these ids, loads them, and reads the ids back from each split.


def picture(number):
    image = np.random.default_rng(number).integers(256, size=(4, 4), dtype=np.uint8)
    image[0, 0] = number
    return image


def multilabel(folder, ids, labels, **settings):
    colours = [f"c{i // 20}" for i in ids]  # later rows bring new categories
    rows = [f"{line},{i},{colours[line]},{labels[line]}\n" for line, i in enumerate(ids)]
    (folder / "a.csv").write_text("line,x,colour,y\n" + "".join(rows))
    return MultilabelFile(str(folder / "a.csv"), 1, ignore=["line"], standardise=False, **settings).load(
        folder
    )


def table(*given, **settings):
    data = multilabel(*given, **settings)
    return data, {"train": data.x_train[:, 0], "test": data.x_test[:, 0]}


def tuning_table(*given, **settings):
    data = multilabel(*given, **settings).for_validation()
    return data, {"train": data.x_train[:, 0], "test": data.x_test[:, 0]}


def sparse_table(folder, ids, labels, **settings):
    # Later rows widen the table at both ends.
    rows = [
        f"{y} {'0:1 ' if i > 150 else ''}1:{i} {2 + i // 20}:1\n" for i, y in zip(ids, labels, strict=True)
    ]
    (folder / "a.svm").write_text("".join(rows))
    data = MultilabelFile(str(folder / "a.svm"), standardise=False, **settings).load(folder)
    column = data.preprocessing["features"].index("feature 1")
    return data, {"train": data.x_train[:, column], "test": data.x_test[:, column]}


def points(folder, ids, labels, **settings):
    np.save(folder / "a.npy", np.c_[ids, np.sin(ids)])
    data = PointsFile(folder / "a.npy", **settings).load(folder)
    shift, scale = data.preprocessing["shift"][0], data.preprocessing["scale"][0]
    return data, {
        split: getattr(data, split)[:, 0] * scale + shift for split in ("train", "validation", "test")
    }


def episodes(folder, ids, labels, **settings):
    observations = np.repeat(ids, 2)[:, None]
    ends = 2 * np.arange(1, len(ids) + 1)
    np.savez(
        folder / "a.npz", observations=observations, actions=np.repeat(labels, 2)[:, None], episode_ends=ends
    )
    data = EpisodesFile(str(folder / "a.npz"), **settings).load(folder)
    splits = {split: getattr(data, f"x_{split}")[:, 0] for split in ("train", "validation", "test")}
    return data, {split: x * data.observation_scale + data.observation_mean for split, x in splits.items()}


def ids_of_image_set(data):
    return data, {split: getattr(data, split)[:, 0, 0, 0] for split in ("train", "validation", "test")}


def ids_of_labelled(data):
    return data, {"train": data.x_train[:, 0, 0, 0], "test": data.x_test[:, 0, 0, 0]}


def save_images(folder, ids, labels):
    np.savez(folder / "a.npz", images=[picture(i) for i in ids], labels=labels)
    return str(folder / "a.npz")


def images(folder, ids, labels, **settings):
    return ids_of_image_set(ImageFile(save_images(folder, ids, labels), **settings).load(folder))


def tuning_images(folder, ids, labels, **settings):
    data = LabelledImageFile(save_images(folder, ids, labels), **settings).load(folder)
    return ids_of_labelled(data.for_validation(0.2))


def images_without_labels(folder, ids, labels, **settings):
    data = LabelledImageFile(save_images(folder, ids, labels), **settings).load(folder)
    return ids_of_image_set(ImageSet.without_labels(data))


def class_folders(folder, ids, labels, **settings):
    for position, (i, label) in enumerate(zip(ids, labels, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(picture(i)).save(
            folder / str(label) / f"{position:03}.{('png', 'bmp')[position % 2]}"
        )
    return ids_of_labelled(LabelledImageFile(str(folder), size=4, **settings).load(folder))


KINDS = [
    table,
    tuning_table,
    sparse_table,
    points,
    episodes,
    images,
    tuning_images,
    images_without_labels,
    class_folders,
]


@pytest.fixture
def load(tmp_path_factory):
    """Return the data, the split of each id, and the hash of each id."""

    def save_and_load(kind, ids, seed=0, **settings):
        labels = np.random.default_rng(seed).permutation(len(ids)) % 2
        data, splits = kind(tmp_path_factory.mktemp("data"), np.array(ids), labels, **settings)
        sides, hashes = {}, {}
        for split, found in splits.items():
            assert data.row_hashes[split].dtype == np.uint64
            for i, row_hash in zip(np.rint(found.tolist()), data.row_hashes[split], strict=True):
                sides.setdefault(int(i), set()).add(split)
                assert hashes.setdefault(int(i), row_hash) == row_hash
        return data, sides, hashes

    return save_and_load


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_keeps_its_side_when_rows_are_added_removed_reordered_repeated_and_relabelled(load, kind):
    _, before, _ = load(kind, range(1, 121))
    edited = np.random.default_rng(0).permutation([*range(21, 201), *range(50, 100)])
    _, after, _ = load(kind, edited, seed=1)
    assert all(len(sides) == 1 for sides in after.values())
    kept = range(21, 121)
    assert [before.get(i) for i in kept] == [after.get(i) for i in kept]
    assert {"train", "test"} <= set().union(*(before.get(i, ()) for i in kept))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_hash_depends_on_neither_the_rule_nor_the_other_rows(load, kind):
    _, _, first = load(kind, range(1, 61))
    _, _, second = load(kind, range(200, 10, -1), seed=1, split_by="position")
    shared = first.keys() & second.keys()
    assert len({first[i] for i in shared}) == len(shared) > 20
    assert all(first[i] == second[i] for i in shared)


@pytest.mark.parametrize(
    ("kind", "digest"),
    [
        (table, "3838b5c0ae6d6091"),
        (points, "c5d3c4232b17647c"),
        (episodes, "7663b057223b468e"),
        (images, "2794eaeb6b0376b3"),
        (class_folders, "485923b251f758ce"),
    ],
)
def test_splitting_by_position_gives_the_data_that_stored_runs_were_trained_on(load, kind, digest):
    assert load(kind, range(1, 41), split_by="position")[0].digest == digest


def test_hashes_never_change():
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from the seed 0
    one, nan = 0x3F800000, 0x7FC00000
    expected = (mix(one ^ mix(0)) + mix(nan ^ mix(2))) % 2**64
    assert hash_rows(np.array([[1, 0, np.nan], [1 + 1e-12, -0.0, -np.nan]])).tolist() == [expected] * 2
    assert hash_image(np.full((1, 2, 3), 7, np.uint8)) == sha256_prefix(b"(1, 2, 1)\x07\x07")
    assert hash_episode(np.ones((1, 1))) == sha256_prefix(b"(1, 1)" + one.to_bytes(4, "little"))


def sha256_prefix(content):
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def test_the_shares_are_right_on_average_and_unrelated_to_the_values():
    grid = np.indices((200, 200)).reshape(2, -1).T.astype(float)
    hashes = hash_rows(grid)
    assert len(set(hashes.tolist())) == len(grid)
    splits = split_by_content("grid", hashes, {"test": 0.3, "validation": 0.1}, "rows")
    counts = [np.bincount(grid[splits[split], 0].astype(int)) for split in ("train", "validation", "test")]
    assert (
        stats.chisquare(np.array(counts), np.tile([[120], [20], [60]], 200), axis=None, ddof=199).pvalue
        > 0.001
    )
    wider = split_by_content("grid", hashes, {"test": 0.5, "validation": 0.1}, "rows")
    assert set(splits["test"]) < set(wider["test"])
    assert set(splits["validation"]) == set(wider["validation"])
    reseeded = split_by_content("grid", hashes, {"test": 0.3}, "rows", seed=1)
    assert np.isin(reseeded["test"], splits["test"]).mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("share", [0.01, 0.2, 0.49])
def test_no_side_of_a_small_table_is_too_small(share):
    for seed in range(50):
        hashes = np.arange(6 + seed % 3, dtype=np.uint64).repeat(2)
        splits = split_by_content(
            "few", hashes, {"test": share, "validation": share}, "rows", seed, minimum=2
        )
        assert sorted(np.concatenate(list(splits.values()))) == list(range(len(hashes)))
        assert min(len(set(hashes[rows])) for rows in splits.values()) >= 2


@pytest.mark.parametrize("share", [0.01, 0.2, 0.99])
def test_every_small_class_is_trained_on_and_tested(share):
    sizes = np.tile([2, 3, 4, 5], 20)
    labels = np.repeat(np.arange(80), sizes)
    held = held_out_by_content(
        "few", np.arange(len(labels), dtype=np.uint64), labels, range(80), share, "test"
    )
    assert np.bincount(labels[held], minlength=80).min() >= 1
    assert (np.bincount(labels[~held], minlength=80) >= np.minimum(sizes - 1, 2)).all()


def test_a_class_of_one_repeated_image_cannot_be_split():
    with pytest.raises(InputError, match="'b' needs two different images"):
        held_out_by_content("few", np.uint64([1, 2, 3, 3]), np.array([0, 0, 1, 1]), "ab", 0.2, "test")


def test_an_image_keeps_its_side_when_a_new_one_changes_the_size_and_the_channels(tmp_path):
    for i in range(60):
        Image.fromarray(picture(i)).save(tmp_path / f"{i}.png")
    before = ImageFile(str(tmp_path)).load(tmp_path)
    Image.fromarray(np.dstack([picture(i) for i in range(3)]).repeat(2, 0)).save(tmp_path / "colour.png")
    after = ImageFile(str(tmp_path)).load(tmp_path)
    assert (before.train.shape[1:], after.train.shape[1:]) == ((1, 4, 4), (3, 32, 32))
    assert all(set(hashes) <= set(after.row_hashes[split]) for split, hashes in before.row_hashes.items())


def test_equal_rows_share_a_fold(tmp_path):
    ids = [*range(40), *range(40)]
    data = multilabel(tmp_path, ids, np.arange(80) % 2)
    folds = list(data.folds(4, seed=0))
    assert sorted(np.concatenate([fold.x_test[:, 0] for fold in folds])) == sorted(ids)
    for fold in folds:
        assert len(fold.x_test) == len(fold.row_hashes["test"]) == 20
        assert not set(fold.x_train[:, 0]) & set(fold.x_test[:, 0])
    assert set(next(data.folds(4, seed=1)).x_test[:, 0]) != set(folds[0].x_test[:, 0])
