"""Text stays text, in overrides and in YAML."""

import inspect
import json
import random
import shlex
from pathlib import Path

import pytest
from hydra.utils import get_object

from ebmlab.errors import InputError
from ebmlab.runs.config import compose, parse, plain, search_path, shipped_targets
from ebmlab.store.records import RunFolder

LOOK_ALIKES = ["123e4567", "1e3", "007", "1_000", "0.10", "+1", "-0", "2024", "true", "FALSE", "nan", "inf"]
FILE_NAMES = [
    *(
        "données.csv",
        "数据/表.csv",
        "tags (1).csv",
        "tags(1)",
        "tags (1,2).csv",
        "[old] a.csv",
        "[1]",
        "{a:1}",
    ),
    *("lr=0.1/a=b.csv", "it's.csv", 'a"b', "~/x", "a#b&c;d!", "int(3)", "glob(*)", "C:\\é\\", "a)", ","),
]
TABLE = ["experiment=multilabel", "data=file"]


@pytest.fixture(autouse=True)
def configs(workspace):
    (workspace / "conf").mkdir()


def value_of(line):
    with search_path(None):
        (override,) = parse([line])
        assert parse([override.input_line])[0].value() == override.value()  # commands hand lines on
    return override.value()


def composed(*overrides, name="config"):
    with search_path("conf"):
        return plain(compose(overrides, name), complete=False)


def write(workspace, name, text):
    (workspace / "conf" / name).parent.mkdir(exist_ok=True)
    (workspace / "conf" / name).write_text(text)


@pytest.mark.parametrize(
    "key", ["tag", "runs_dir", "data_dir", "++data.path", "logger.project", "experiment.feature_layer"]
)
def test_text_is_kept_as_typed(key):
    assert [value_of(f"{key}={text}") for text in LOOK_ALIKES + FILE_NAMES] == LOOK_ALIKES + FILE_NAMES


def test_so_is_every_setting_that_a_shipped_class_declares_as_text():
    keys = {
        f"{group}.{name}"
        for group in ("data", "energy", "loss", "sampler", "regulariser", "logger")
        for target in shipped_targets(group).values()
        for name, parameter in inspect.signature(get_object(target), eval_str=True).parameters.items()
        if parameter.annotation in (str, str | None, Path, Path | None)
    }
    assert "logger.project" in keys
    assert {key for key in keys if value_of(f"{key}=1e3") != "1e3"} == set()


def test_so_is_any_text_without_a_meaning_in_hydras_grammar():
    chance = random.Random(0)
    for _ in range(500):
        text = "".join(chance.choices("01e._-+é=()[]{}:' \"/#~", k=chance.randint(1, 7))).strip()
        if not text.startswith(("'", '"')):
            assert value_of(f"tag={text}") == text


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("tag=null", "null"),
        ("tag=", ""),
        ("logger.entity=null", None),
        ("tag='a,b'", "a,b"),
        (r"data.path=a\,b\ \(é\)", "a,b (é)"),
        ("beta=1e3", 1000),
        ("energy.sizes=[1, [2_0,true], []]", [1, [20, True], []]),
        ("energy.file=poids (é).pt", "poids (é).pt"),
        ("energy.files=[é,'a,b',1]", ["é", "a,b", 1]),
        ("experiment.pretraining=[data=file,data.path=é]", ["data=file", "data.path=é"]),
    ],
)
def test_hydras_own_spellings_keep_their_meaning(line, value):
    assert value_of(line) == value


@pytest.mark.parametrize("sweep", ["1e3,007,é (1)", "choice(1e3, '007', é (1))"])
def test_each_value_of_a_sweep_is_text(sweep):
    with search_path(None):
        values = list(parse([f"tag={sweep}"])[0].sweep_string_iterator())
    assert [value_of(f"tag={value}") for value in values] == ["1e3", "007", "é (1)"]


def test_text_may_refer_to_other_settings():
    assert composed("tag=1e3", "runs_dir=é/${tag}/${oc.env:UNSET,x}")["runs_dir"] == "é/1e3/x"


def test_column_names_are_text_for_our_readers_alone():
    names = ["2024", "1e3", "0.10", "true", "null", "âge (ans)"]
    data = composed(*TABLE, f"data.labels=[{','.join(names)}]", "data.ignore=[1_0]", "data.test_path=7")[
        "data"
    ]
    assert (data["labels"], data["ignore"], data["test_path"]) == (names, ["1_0"], "7")
    assert composed(*TABLE, "data.labels=2")["data"]["labels"] == 2
    assert composed(*TABLE, "data._target_=mine.Digits", "data.labels=[0,1]")["data"]["labels"] == [0, 1]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("tag: 010", "tag"),
        ("runs_dir: 1e3", "runs_dir"),
        ("tag: no", "tag"),
        ("data: {labels: [0.10]}", "labels"),
    ],
)
def test_a_yaml_number_in_place_of_text_is_refused(workspace, text, key):
    write(workspace, "recipe/own.yaml", f"# @package _global_\n{text}")
    with pytest.raises(InputError, match=f"{key}.*quotes"):
        composed(*TABLE, "recipe=own")


def test_so_is_one_that_names_a_studys_row(workspace):
    write(workspace, "study/own.yaml", "rows: [{name: 0.10}]")
    with pytest.raises(InputError, match=r"study\.rows\.0\.name"):
        composed(name="study/own")
    assert composed("study.rows.0.name=0.10", name="study/own")["study"]["rows"] == [{"name": "0.10"}]


@pytest.mark.parametrize(
    "line", ["tag=a,$1", "tag=1,2", "tag=é,it's", "+energy.file=[é", "+energy.file={a:é}"]
)
def test_an_error_shows_a_quoted_form_that_works(command, line):
    result = command("train", line)
    (advice,) = shlex.split(result.err.partition("as in ")[2])
    assert (result.code, value_of(advice)) == (2, line.partition("=")[2])


@pytest.mark.slow
def test_every_command_keeps_text(command, workspace):
    (workspace / "2024").write_text(
        "x,y,1e3,007\n" + "".join(f"{i},{i % 7},{i % 2},{i % 3 // 2}\n" for i in range(40))
    )
    table = [*TABLE, "data.path=2024", "data.format=csv", "data.labels=[1e3,007]"]
    write(
        workspace,
        "study/own.yaml",
        json.dumps(
            {
                "title": "Own",
                "base": table,
                "seeds": {"smoke": 1},
                "rows": [{"name": "a", "overrides": ["tag=1_000"]}],
                "columns": [{"name": "score"}],
            }
        ),
    )
    common = "budget=smoke logger=csv runs_dir=1e3 data_dir=(é)"
    assert command("train -m tag=1e3,1000.0", *table, common).code == 0
    assert command("fetch own -cd conf", common).code == 0
    assert command("reproduce own -cd conf hydra/launcher=basic", common).code == 0
    folders = {
        RunFolder(p.parent).read().config["tag"]: p.parent for p in workspace.glob("1e3/*/record.json")
    }
    assert folders.keys() == {"1e3", "1000.0", "1_000"}
    (workspace / "2024").rename(workspace / "0.10")
    assert command(f"evaluate {folders['1e3']} data.path=0.10 data_dir=1e4").code == 0
