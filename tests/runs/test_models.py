"""`ebmlab.load`, `ebmlab predict` and `init_from`, held to the scores that the runs recorded."""

import csv
import io
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.ensemble import ExtraTreesRegressor

import ebmlab
from ebmlab.errors import InputError
from ebmlab.learners import ExtraTreesBaseline
from ebmlab.randomness import stream_seed
from ebmlab.runs.execute import execute

SHOP = "experiment=multilabel data=file data.path=train.csv data.test_path=test.csv"
SHOP += " data.labels=2 data.ignore=[id]"
TINTS = "data=file data.path=tints.npz"
STORED = Path(__file__).parent / "stored/mnist_smoke_beta0_seed0_d6ebd360c223"
LABELS = ["cheap", "=red"]


@pytest.fixture
def train(plan):
    def run(*texts):
        planned = plan(*" ".join(texts).split(), base=())
        record = execute(planned)
        assert record.status == "finished", record.message
        return planned.folder.path, record.metrics

    return run


@pytest.fixture
def shop(workspace):
    """The test rows of a table with large units, categories, gaps and identifiers."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"+{i}" for i in range(200)], "price": random.normal(5000, 900, 200)})
    table["colour"] = random.choice(["red", "green", "blue"], 200)
    table["sale"], table["weight"] = random.choice(["Yes", "No"], 200), random.normal(size=200)
    table["cheap"], table["=red"] = (table.price < 5000).astype(int), (table.colour == "red").astype(int)
    table.loc[::7, "weight"] = np.nan
    table[:150].to_csv("train.csv", index=False)
    table[150:].to_csv("test.csv", index=False)
    return table[150:]


def written(command, *words):
    result = command("predict", *map(str, words))
    assert result.code == 0, result.err
    return pd.read_csv(io.StringIO(result.out), dtype={"id": str, "class": str})


def as_format_1(run):
    model = torch.load(run / "model.pt")
    new = ("coding", "hyper_parameters", "predictor", "test_probabilities")
    torch.save({key: value for key, value in model.items() if key not in new}, run / "model.pt")


@pytest.mark.parametrize("energy", ["pairwise", "logistic_regression", "extra_trees", "constant"])
def test_a_multilabel_model_repeats_its_test_score_from_raw_rows(energy, train, shop):
    run, metrics = train(SHOP, f"energy={energy}")
    Path("train.csv").rename("gone.csv")
    model = ebmlab.load(run)
    assert (model.label_names, model.feature_names) == (LABELS, ["price", "colour", "sale", "weight"])
    predicted = model.predict(shop.iloc[:, ::-1])
    assert 100 * (predicted == shop[LABELS].to_numpy()).mean() == pytest.approx(metrics["accuracy"])
    assert model.predict(shop[3:4]).tolist() == predicted[3:4].tolist()  # which has only one colour

    as_format_1(run)
    with pytest.raises(InputError, match=r"train\.csv"):
        ebmlab.load(run)
    np.testing.assert_array_equal(ebmlab.load(run, "data.path=gone.csv").predict("test.csv"), predicted)


def test_rows_are_read_alike_from_every_format(train, shop, command):
    run, _ = train(SHOP, "energy=logistic_regression")
    rows = shop.drop(columns=LABELS)
    expected = ebmlab.load(run).predict_proba(rows)
    assert 100 * ((expected > 0.5) == shop[LABELS].to_numpy()).mean() > 90
    rows.iloc[:, ::-1].to_csv("excel.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    rows.rename(columns=str.upper).to_csv("loud.csv")
    rows.drop(columns="id").to_csv("bare.csv", header=False, index=False)
    header = "@relation r\n@attribute id string\n@attribute price real\n@attribute colour {red,green,blue}\n"
    header += "@attribute sale {Yes,No}\n@attribute weight real\n@data\n"
    Path("rows.arff").write_text(header + rows.to_csv(header=False, index=False, na_rep="?"))
    indicators = [rows.colour == colour for colour in ("blue", "green", "red")]
    np.save("rows.npy", coded := np.c_[rows.price, *indicators, rows.sale == "Yes", rows.weight])
    np.savez("rows.npz", X=coded, Y=shop[LABELS])
    for name in ("test.csv", "excel.csv", "loud.csv", "bare.csv", "rows.arff", "rows.npy", "rows.npz"):
        np.testing.assert_allclose(
            written(command, run, name, "--scores").iloc[:, -2:], expected, err_msg=name
        )

    assert command(f"predict {run} excel.csv -o out/labels.csv").code == 0
    with Path("out/labels.csv").open() as file:
        lines = list(csv.reader(file))
    assert lines[:2] == [["id", "cheap", "'=red"], ["+150", *(str(int(p > 0.5)) for p in expected[0])]]


def test_rows_that_do_not_fit_are_refused_with_the_cause(train, shop, command):
    run, _ = train(SHOP, "energy=constant")
    shop.drop(columns="price").to_csv("less.csv")
    shop.assign(colour="pink").to_csv("pink.csv")
    np.save("narrow.npy", np.zeros((2, 4)))
    before = Path("test.csv").read_text()
    causes = {"less.csv": "'price'", "pink.csv": "'pink'", "narrow.npy": "6 numbers", "none.csv": "none.csv"}
    causes |= {"test.csv -o test.csv": "the input", "test.csv --pixel-range 0 1": "no effect"}
    for words, cause in causes.items():
        result = command(f"predict {run} {words}")
        assert (result.code, cause in result.err) == (2, True), result.err
    assert Path("test.csv").read_text() == before


def test_libsvm_rows_keep_the_numbering_of_training(train, workspace):
    Path("tags.svm").write_text("".join(f"{i % 2} {i % 2}:1 2:{i / 50}\n" for i in range(50)))
    Path("new.svm").write_text("1:1\n")  # alone, it would be numbered from 1
    run, _ = train("experiment=multilabel data=file data.path=tags.svm energy=extra_trees")
    assert ebmlab.load(run).predict("new.svm").tolist() == [[0, 1]]


def test_other_names_or_units_make_another_run(plan, shop):
    def folder(*more):
        return plan(*SHOP.split(), *more, base=()).folder.path

    execute(first := plan(*SHOP.split(), base=()))
    for name in ("train.csv", "test.csv"):
        Path(name).write_text(Path(name).read_text().replace("cheap", "bargain"))
    assert first.folder.path not in (folder(), folder("reuse=any_code"))


def test_the_stored_forest_is_scikit_learns():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(200, 5)).round(1), random.random((200, 3)) < 0.4
    x[:20] = x[20:40]  # leaves that stay mixed
    seed = stream_seed(0, "trees") % 2**32
    peer = ExtraTreesRegressor(7, max_features="sqrt", random_state=seed).fit(x, y)
    edges = peer.estimators_[0].tree_.threshold[:, None].repeat(5, 1)
    rows = np.r_[x, edges, random.normal(size=(300, 5))]
    np.testing.assert_allclose(ExtraTreesBaseline(7).fit(x, y).probabilities(rows), peer.predict(rows))


def test_an_image_energy_takes_pixels_in_the_scale_that_they_are_in(train, workspace, command):
    images = np.random.default_rng(0).integers(256, size=(60, 12, 12), dtype=np.uint8)
    np.savez("signed.npz", images=images / 127.5 - 1)
    run, _ = train("data=file data.path=signed.npz")
    Path("signed.npz").unlink()
    state = torch.get_rng_state()
    model, bright = ebmlab.load(run), images[:5] // 2 + 128
    assert torch.equal(state, torch.get_rng_state())
    expected = model.module.energy(torch.tensor(bright)[:, None] / 127.5 - 1).detach().numpy()
    # Alone, these floats would pass for [0, 1].
    for same in (bright, bright / 127.5 - 1, torch.tensor(bright)[:, None], bright[..., None].repeat(3, 3)):
        np.testing.assert_allclose(model.energy(same), expected, 1e-5)
    np.testing.assert_allclose(model.energy(bright / 255, pixel_range=(0, 1)), expected, 1e-5)
    for wrong in (bright.astype(float), bright.astype("u2")):
        with pytest.raises(InputError, match="pixel_range"):
            model.energy(wrong)

    Path("new").mkdir()
    for i, image in enumerate(bright):
        Image.fromarray(image).save(f"new/{i}.png")
    table = written(command, run, "new")
    assert list(table.image) == [f"new/{i}.png" for i in range(5)]
    np.testing.assert_allclose(table.energy, expected, 1e-5)
    assert model.energy(np.zeros((1, 40, 30, 3), np.uint8)).shape == (1,)

    assert command(f"sample {run} evaluation.samples=3 evaluation.seed=4").code == 0
    np.testing.assert_array_equal(model.sample(3, seed=4), np.load(run / "samples/samples.npz")["images"])


@pytest.fixture
def tiny_stable(train, workspace):
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
    np.savez("noise.npz", images=images)
    return train("recipe=stable data=file data.path=noise.npz energy.width=2 experiment.steps=2")[0]


def test_images_are_read_in_chunks_with_one_row_for_each(tiny_stable, command, monkeypatch):
    # The images are larger than the model's, so that reading them all at once would show.
    images = np.random.default_rng(1).integers(256, size=(700, 8, 8), dtype=np.uint8)
    large = images.repeat(16, 1).repeat(16, 2)
    np.save("many.npy", large)
    np.savez_compressed("many.npz", x=large)
    model = ebmlab.load(tiny_stable)
    expected = model.energy(large)
    denoised = model.denoise(large[:40])

    monkeypatch.setattr("ebmlab.data.images.MAX_BYTES", 20_000)
    monkeypatch.setattr("ebmlab.data.pixels.KEPT_BYTES", 1000)
    monkeypatch.setattr("ebmlab.data.image_stacks.SLICE_IMAGES", 16)
    monkeypatch.setattr("ebmlab.data.new_images.CHUNK_IMAGES", 16)
    tracemalloc.start()
    energies = model.energy("many.npz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < large.nbytes / 4
    np.testing.assert_allclose(energies, expected, rtol=1e-5)

    assert command(f"predict {tiny_stable} many.npy -o out.csv").code == 0
    table = pd.read_csv("out.csv")
    assert list(table.image) == [f"many.npy[{i}]" for i in range(700)]
    np.testing.assert_allclose(table.energy, expected, rtol=1e-5)
    np.save("some.npy", np.asfortranarray(large[:40]))
    assert command(f"sample {tiny_stable} --denoise some.npy -o clean").code == 0
    np.testing.assert_array_equal(np.load("clean/denoised.npz")["images"], denoised)


def test_an_images_scale_does_not_depend_on_its_chunk(tiny_stable, command, monkeypatch):
    images = np.random.default_rng(1).integers(256, size=(6, 8, 8), dtype=np.uint8)
    Path("mixed").mkdir()
    for i, image in enumerate(images):
        Image.fromarray(image if i < 4 else image * np.uint16(16)).save(f"mixed/{i}.png")
    monkeypatch.setattr("ebmlab.data.pixels.KEPT_BYTES", 100)
    monkeypatch.setattr("ebmlab.data.new_images.CHUNK_IMAGES", 2)
    table = written(command, tiny_stable, "mixed --pixel-range 0 4080")
    np.testing.assert_allclose(table.energy, ebmlab.load(tiny_stable).energy(images), rtol=1e-5)

    Path("mixed/9.png").write_text("not an image")
    result = command(f"predict {tiny_stable} mixed --pixel-range 0 4080")
    assert (result.code, result.out, "9.png" in result.err) == (2, "", True)


def test_every_input_row_gets_an_output_row(train, shop, command):
    run, _ = train(SHOP, "energy=logistic_regression")
    rows = ["-122.4,4000,red,Yes,1", ",,,,", "b,6000,blue,No,", "-122.4,4000,red,Yes,1", ",,,,"]
    Path("new.csv").write_text("\n".join(["id,price,colour,sale,weight", *rows, ""]))
    table = written(command, run, "new.csv")
    assert list(table.id.fillna("")) == ["-122.4", "", "b", "-122.4", ""]
    assert table[["cheap", "'=red"]].to_numpy()[[0, 2, 3]].tolist() == [[1, 1], [0, 0], [1, 1]]


def test_a_run_of_format_1_loads_and_can_be_started_from(train, workspace):
    run = Path(shutil.copytree(STORED, "old"))
    with pytest.warns(RuntimeWarning, match="has changed"):
        model = ebmlab.load(run)
    assert np.isfinite(model.energy(model.sample(2))).all()
    with pytest.raises(InputError, match="pixel_range"):
        model.energy(np.full((1, 28, 28), 0.5))
    width = model.config["energy"]["width"]
    assert train(f"data=digits energy.width={width} init_from=old")


@pytest.mark.parametrize(
    "settings",
    ["pretraining", "continual experiment.tasks=3", "continual experiment.tasks=3 energy=quadratic"],
)
def test_a_classifier_repeats_its_test_score_under_the_users_names(settings, train, small_files, command):
    arrays, names = dict(np.load("tints.npz")), np.array(list("zyxwvu"))
    np.savez("tints.npz", **arrays | {key: names[arrays[key]] for key in ("y_train", "y_test")})
    np.save("new.npy", arrays["x_test"])
    run, metrics = train(
        f"experiment={settings}", TINTS, "experiment.class_order=shuffled" * ("=3" in settings)
    )
    table = written(command, run, "new.npy", "--scores")
    assert 100 * (table["class"] == names[arrays["y_test"]]).mean() == pytest.approx(metrics["accuracy"])
    assert list(table.iloc[:, 2:].idxmin(axis=1)) == list(table["class"])
    as_format_1(run)
    assert list(ebmlab.load(run).predict(arrays["x_test"])) == list(table["class"])


def test_a_density_on_the_plane_is_in_the_datas_units(train, workspace):
    points = pd.DataFrame(np.random.default_rng(0).normal([500, 0], [100, 0.1], (200, 2)), columns=[*"xy"])
    points.to_csv("points.csv", index=False)
    run, metrics = train(
        "experiment=swiss_roll data=file data.path=points.csv",
        "experiment.batch_size=64 data.split_by=position",
    )
    model, held_out = ebmlab.load(run), points.iloc[np.random.default_rng(0).permutation(200)[160:]]
    assert -model.energy(held_out[["y", "x"]]).mean() == pytest.approx(metrics["log_likelihood"], 1e-5)
    assert model.energy([[0.0, 50.0]]) == np.inf
    drawn = model.sample(2000)
    assert np.isfinite(model.energy(drawn)).all()
    assert (abs(drawn.mean(0) - [500, 0]) < [200, 0.2]).all()


def test_a_policy_acts_in_the_environments_units(train, built, workspace):
    x = np.random.default_rng(0).normal(50, 9, (300, 4))
    actions, ends = 15 + 5 * np.tanh(x[:, :2] - 50), np.arange(30, 301, 30)
    np.savez("walks.npz", observations=x, actions=actions, episode_ends=ends, action_low=10, action_high=20)
    settings = "experiment=imitation data=file data.path=walks.npz"
    (run, metrics), (_, data, _) = train(settings), built(*settings.split(), base=())
    model, raw = ebmlab.load(run), data.x_test * data.observation_scale + data.observation_mean
    errors = (model.predict(raw) - 10) / 10 - data.y_test
    assert np.sqrt(np.square(errors).mean()) == pytest.approx(metrics["action_error"], 1e-4)
    np.testing.assert_allclose(model.predict(raw[0]), model.predict(raw)[0], 1e-5)


def test_a_joint_energy_predicts_its_minimum(train):
    model, x = ebmlab.load(train("experiment=bounds")[0]), np.eye(8)
    best = model.energy(x, model.predict(x))
    assert all((best <= model.energy(x, np.full(8, y)) + 1e-6).all() for y in np.linspace(-1, 1, 21))


@pytest.mark.parametrize(
    ("settings", "still"),
    [
        ("experiment=toy evaluation.samples=50 experiment.weight_averaging=0.9", "learning_rate=1e-12"),
        ("experiment=multilabel data=file data.path=tags.npz", "learning_rates=[1e-12]"),
    ],
)
def test_init_from_starts_from_those_weights_and_enters_the_identity(
    settings, still, train, plan, small_files
):
    first, _ = train(settings)
    start = Path(shutil.copytree(first, "start"))
    onward = f"{settings} seed=1 experiment.{still} init_from="
    second, _ = train(f"{onward}start")
    before, after = (torch.load(run / "model.pt")["energy"] for run in (first, second))
    torch.testing.assert_close(after, before)

    def folder(start, *more):
        return plan(*f"{onward}{start}".split(), *more, base=()).folder.path

    assert folder(first / "model.pt") == second
    assert second not in (folder("null"), folder("null", "reuse=any_code"))
    shutil.copy(second / "model.pt", start)
    assert second not in (folder("start"), folder("start", "reuse=any_code"))
    shutil.rmtree(start)
    assert ebmlab.load(second)


def test_a_start_that_does_not_fit_is_refused_before_any_folder(train, shop, command):
    run, _ = train(SHOP)
    for name in ("train", "test"):
        pd.read_csv(f"{name}.csv").iloc[:, [0, 4, 2, 3, 1, 5, 6]].to_csv(f"{name}2.csv", index=False)
    causes = {
        SHOP.replace(".csv", "2.csv"): "other features",
        f"{SHOP} energy.hidden=7": "size mismatch",
        f"{SHOP} energy=extra_trees": "no weights",
        "experiment=bounds": "does not fit",
        f"{SHOP} init_from=nowhere": "not a run",
    }
    for settings, cause in causes.items():
        result = command(f"train budget=smoke init_from={run} runs_dir=new {settings}")
        assert (result.code, cause in result.err, Path("new").exists()) == (2, True, False), result.err
