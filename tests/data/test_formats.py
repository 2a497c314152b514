import csv
import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.io import arff
from sklearn.datasets import dump_svmlight_file

from ebmlab.errors import InputError, MissingDataError
from ebmlab.files import limits
from ebmlab.files.tables.formats import read_multilabel

NAN = np.nan
X = [[1.5, 0, 0, 1], [-2000.25, 0, 1, 0], [NAN, 1, 0, 0]]
Y = [[1, 0], [0, 1], [0, 0]]
CSV = "size,colour,café,owl\n1.5,red,1,0\n-2000.25,dark green,0,1\n,blue,0,0\n"
HEADER = """@relation 'birds: -C -2'
@attribute 'wing size' numeric
@attribute colour {blue,'dark green',red}
@attribute café {0,1}
@attribute 'Swainson\\'s owl' {0,1}
@data
"""
ARFF = HEADER + "1.5,red,1,0\n-2000.25,'dark green',0,1\n?,blue,0,0\n"
XML = """<?xml version="1.0" encoding="utf-8"?>
<labels xmlns="http://mulan.sourceforge.net/labels">
<label name="Swainson's owl"><label name="café"/></label></labels>"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, *labels, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_multilabel(tmp_path / name, *labels, **options)

    return write_and_read


def assert_reads(result, x=X, y=Y):
    assert_array_equal(result[0], x)
    assert_array_equal(result[1], y)


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        ARFF,
        "\ufeff" + ARFF.replace("\n", "\r\n"),
        ARFF.replace("\n", "\r"),
        ARFF.replace("@attribute ", "\t@ATTRIBUTE\t").replace("@data", "@DATA"),
        "% it's 100% made up\n" + ARFF.replace("\n", " % why not\n\n"),
        ARFF.replace(",", " , ").replace(" {0", "{0"),
        ARFF.replace("numeric", "integer"),
        ARFF.replace("{0,1}", "{1,0}"),
        ARFF.replace("{0,1}", "numeric"),
        ARFF.replace(",", "\t"),
        ARFF.replace(",", " "),
        ARFF.replace(",", ",,").replace("\n", ",\n"),
        ARFF.replace("?", ""),
        ARFF.replace("@data\n", "@data ").replace("1.5,red", "'1.5',\"red\""),
        ARFF.replace("'dark green',0", r'"dark\40gr\145en",0'),
        ARFF.replace("dark green", r"d\'a\tr\\k 5\% {g},"),
        ARFF.replace("numeric", "real [-3000,2]").replace("1,0\n", "1,0,{1}\n"),
        HEADER + "{0 1.5 1 red 2 1}\n{0,-2000.25,1,'dark green',3,1} {1.0}\n{ 0\t? }",
        HEADER + "{0 1.5,1 red,2 1}\n{0 -2000.25, 1 'dark green', 3 1}\n{0 ?}",
        HEADER + "1.5,red,1,0\n{0 -2000.25,1 'dark green',3 1}\n{0 ?}",
    ],
)
def test_arff_forms(read, text):
    assert_reads(read("a.arff", text))


FIRST, LAST, MOVED = ["a", "b"], ["d", "e"], " -weka.filters.unsupervised.attribute.Reorder-R3-last,1,2"
COLUMNS = {"a": [1, 0, 0], "b": [0, 1, 0], "c": [0, 0, 1], "d": [1, 1, 0], "e": [0, 1, 1]}


@pytest.fixture
def labels_of(read, tmp_path):
    def names(options, xml, labels, **changes):
        if xml:
            listed = "".join(f'<label name="{name}"/>' for name in xml)
            (tmp_path / "Notes.XML").write_text(f"<labels>{listed}</labels>")
        columns = COLUMNS | changes
        header = "".join(f"@attribute {name} numeric\n" for name in columns)
        rows = "\n".join(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
        _, y = read("notes-train.arff", f"@relation 'notes: {options}'\n{header}@data\n{rows}", labels)
        return [name for found in y.T.tolist() for name in columns if columns[name] == found]

    return names


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "xml", "labels", "expected"),
    [
        ("-C 2", None, None, FIRST),
        ("-C -2", None, None, LAST),
        ("-C -2", None, 2, LAST),
        ("-C 2", LAST, None, LAST),
        ("-C 99", LAST, None, LAST),
        ("-C -2", FIRST, None, FIRST),
        ("-C 2", LAST, 2, LAST),
        ("-C 3", LAST, 2, LAST),
        ("-C 2", FIRST, 2, FIRST),
        ("-C 2" + MOVED, None, 2, LAST),
        ("-C 2", LAST, ["c"], ["c"]),
        ("", ["unrelated"], 2, LAST),
    ],
)
def test_the_user_outranks_the_xml_file_which_outranks_the_relation(
    labels_of, options, xml, labels, expected
):
    assert labels_of(options, xml, labels) == expected


@pytest.mark.parametrize(("options", "xml"), [("-C 3", None), ("", FIRST)])
def test_a_count_that_overrules_the_file_says_so(labels_of, options, xml):
    with pytest.warns(RuntimeWarning, match="last columns"):
        assert labels_of(options, xml, 2) == LAST


@pytest.mark.parametrize(("options", "labels"), [("-C 2", 2), ("-C 2" + MOVED, None)])
def test_labels_that_could_be_at_either_end_are_refused(labels_of, options, labels):
    with pytest.raises(InputError, match="first or the last"):
        labels_of(options, None, labels)
    assert labels_of(options, None, labels, e=[0.5, 1, 2]) == FIRST


@pytest.mark.parametrize("spelling", [r"'l\'eau'", r"l\'eau", "l'eau", '"l\'eau"', r"'l\47eau'"])
def test_every_spelling_of_a_name_matches_the_plain_one(read, spelling):
    for name in ("l'eau", r"l\'eau"):
        assert_reads(read("a.arff", ARFF.replace("café", spelling), [name, "Swainson's owl"]))


def test_labels_by_xml_names_or_count(read, tmp_path):
    text = ARFF.replace(": -C -2", "")
    (tmp_path / "a.xml").write_text(XML, encoding="utf-8-sig")
    for labels in (None, 2, np.int64(2), tmp_path / "a.xml", str(tmp_path / "a.xml")):
        assert_reads(read("a-train.arff", text, labels))
    assert_reads(read("b.arff", text, ["Swainson's owl", "cafe\u0301"]), y=np.fliplr(Y))


def test_ignored_and_missing_nominal_attributes(read):
    text = HEADER.replace("numeric", "date 'yyyy-MM'") + "2020-01,?,1,0"
    assert_reads(read("a.arff", text, ignore=["wing size"]), [[NAN] * 3], [[1, 0]])


@pytest.mark.parametrize("labels", [2, ["café", "owl"]])
@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , ").rstrip("\n"),
        CSV.replace(",", ";").replace(".", ","),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
        CSV.replace("-2000.25", '"−2,000.25"').replace("\n,", "\n#N/A,"),
        "Survey of birds,,,\n,,,\n" + CSV + ",,,\n\n",
        CSV.replace("\n", ",,\n"),
        "".join(f",{line}\n" for line in CSV.splitlines()),
        "".join(f"{number or ''},{line}\n" for number, line in enumerate(CSV.splitlines())),
        CSV.replace(",1", ",TRUE").replace(",0", ",False"),
        CSV.replace(",0", ",-1"),
        "# " + CSV,
    ],
)
def test_csv_forms(read, text, labels):
    assert_reads(read("a.csv", text, labels))


@pytest.mark.parametrize("header", ["", "0,1,2,3\n", "400.5,401.5,a,b\n"])
def test_csv_keeps_every_row_with_or_without_a_header(read, header):
    assert_reads(read("a.csv", header + CSV.split("\n", 1)[1], 2))


def test_a_name_matches_in_another_case_unless_that_is_ambiguous(read):
    assert_reads(read("a.csv", CSV, ["CAFÉ", "Owl"]))
    assert_reads(read("a.csv", "y,Y\n5,1\n", ["Y"]), [[5]], [[1]])
    with pytest.raises(InputError, match="no column 'ab'"):
        read("a.csv", "aB,Ab\n0,1\n", ["ab"])


def test_csv_options_settle_what_is_ambiguous(read):
    text = "id;site;x;y\n2020-01-02;7;1,234;1\n2020-01-03;10;2;0\n"
    options = {"ignore": ["id"], "nominal": ["site"]}
    assert_reads(
        read("a.txt", text, 1, format="csv", decimal=",", **options), [[1, 1.234], [0, 2]], [[1], [0]]
    )
    assert_reads(read("a.csv", text, 1, decimal=".", **options), [[1, 1234], [0, 2]], [[1], [0]])


def test_libsvm_numbering(read):
    x = [[0.5, 0], [0, 2]]
    assert_reads(read("a.txt", "0,2 1:0.5 # note\r\n\r\n 2:2"), x, [[1, 0, 1], [0, 0, 0]])
    assert_reads(read("a.svm", "1,2 0:0.5\n2 1:2"), x, [[1, 1], [0, 1]])
    assert_reads(read("a.svm", "1 0:0.5\n2 1:2", [0, 1, 2]), x, [[0, 1, 0], [0, 0, 1]])
    assert_reads(read("a.svm", "1 3 3\n1 1:2"), [[0, 2, 0]], [[0, 1, 0]])


@pytest.mark.parametrize("seed", range(5))
def test_every_format_gives_back_what_another_writer_wrote(read, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(30, 6)).round(5) * (generator.random((30, 6)) < 0.5)
    y = (generator.random((30, 4)) < 0.4).astype(int)
    x[3] = y[3] = 0
    dump_svmlight_file(x, y, svm := io.BytesIO(), multilabel=True, zero_based=seed % 2 == 0)
    csv.writer(table := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(np.hstack([x, y]).tolist())
    assert_reads(read("a.svm", svm.getvalue()), x, y)
    assert_reads(read("a.csv", table.getvalue(), 4), x, y)
    assert_reads(read("a.npz", npz(x=x, Y=y.astype(bool))), x, y)


def test_real_arff_agrees_with_scipy(real_data):
    path = real_data("multilabel/emotions") / "multilabel/emotions/emotions-train.arff"
    rows, meta = arff.loadarff(path)
    table = np.column_stack([rows[name].astype(float) for name in meta.names()])
    assert_reads(read_multilabel(path), table[:, :-6], table[:, -6:])


REFUSALS = [
    ("a.csv", CSV.encode("cp1252"), 2, r"not UTF-8 text \(line 1\)"),
    ("a.csv", CSV.encode("utf-16"), 2, "not UTF-8"),
    ("a.svm", "1 1:1".encode("utf-16-le"), None, "not UTF-8"),
    ("a.csv", " \n", 2, "is empty"),
    ("a.csv", "x,y\n", 1, "no data rows"),
    ("a.csv", CSV, None, "which columns are labels"),
    ("a.csv", CSV, 0, "labels cannot be 0"),
    ("a.csv", CSV, True, "labels cannot be True"),
    ("a.csv", CSV, 4, "too few for 4 labels"),
    ("a.csv", CSV, ["hawk"], "no column 'hawk'"),
    ("a.csv", CSV, ["owl", "owl"], "more than once"),
    ("a.csv", "y,x,y\n1,2,0", ["y"], "2 columns called 'y'"),
    ("a.csv", CSV + "1,red,2,0", 2, "line 5: 'café' is 2, but a label"),
    ("a.csv", CSV + "1,red,-1,0", 2, "line 5: 'café' is -1"),
    ("a.csv", CSV + "1,red,,0", 2, "line 5: 'café' is missing"),
    ("a.csv", CSV + "1,red,1", 2, "line 5: expected 4 cells, but found 3"),
    ("a.csv", CSV + "1,5,red,1,0", 2, "line 5: expected 4 cells, but found 5"),
    ("a.csv", CSV + '1,"red,1,0\n2,red,1,0', 2, "line 5: a quote is never closed"),
    ("a.csv", CSV + "1.o,red,1,0", 2, "line 5: 'size' is '1.o'"),
    ("a.csv", CSV + "1_0,red,1,0", 2, "line 5: 'size' is '1_0'"),
    ("a.csv", CSV + "inf,red,1,0", 2, "line 5: 'size' is inf"),
    ("a.csv", CSV + "1,Red,1,0", 2, "line 5: .* misspelling of 'red'"),
    ("a.csv", "1,2,x,0\n1,2,1,0", 2, "line 1: 'column 3' is 'x'"),
    ("a.csv", "x,y\n$12,1", 1, "12', which is not a plain number"),
    ("a.csv", "x,y\n12%,1\n0.5,0", 1, "line 3: .* as percentages, or none"),
    ("a.csv", ",x,y\nred,1,1\nblue,2,0", 1, "first column has no name"),
    ("a.csv", "x;y\n1.234;1", 1, "line 2: '1.234' may be a fraction or thousands"),
    ("a.csv", "id,y\n" + "".join(f"r{i},1\n" for i in range(30)), 1, "like an identifier"),
    ("a.csv", "1 2 1\n3 4 0", 1, "no columns separated by"),
    ("a.txt", CSV, 2, "Set format"),
    ("a.xlsx", b"PK", 2, "workbook"),
    ("a.arff", CSV, 2, "no @data"),
    ("a.arff", HEADER, None, "no data rows"),
    ("a.arff", ARFF.replace("-C -2", "-C 4"), None, "declares -C 4, but has 4"),
    ("a.arff", ARFF + "1,5,red,1,0", None, "line 10: .* 4 declared"),
    ("a.arff", ARFF + "1,'red,1,0", None, "line 10: .*quotes"),
    ("a.arff", ARFF + "1_0,red,1,0", None, "line 10: '1_0'"),
    ("a.arff", ARFF.replace("numeric", "string"), None, "ignore=\\['wing size'\\]"),
    ("a.arff", ARFF.replace("colour", "").replace(" {blue", "\n{blue"), None, "line 3: expected"),
    ("a.arff", ARFF + "1,red,1", None, "line 10: .* 4 declared attributes"),
    ("a.arff", ARFF + "1,'9%',1,0", None, "line 10: .*9%. is not among"),
    ("a.arff", ARFF + "x,red,1,0", None, "line 10: .*not a number"),
    ("a.arff", ARFF + "1,red,?,0", None, "line 10: 'café' is missing"),
    ("a.arff", ARFF + "1,red,1,0,{2}", None, "line 10: .*instance weight"),
    ("a.arff", HEADER + "{0 1,0 2}", None, "line 7: an index occurs twice"),
    ("a.arff", HEADER + "{4 1}", None, "line 7: .* 4 declared attributes"),
    ("a.arff", HEADER + "{0 1,1", None, "line 7: .*not an ARFF row"),
    ("a.svm", "0 1:1\n\n1 1:x\n0 1:1", None, "line 3: expected"),
    ("a.svm", "0 2:1 1:1", None, "line 1: .*sorted"),
    ("a.svm", "0 1:1\n-1 1:1", None, "line 2: the label -1"),
    ("a.svm", "1 1:1\n2 1:1", 3, "may start at 0 or at 1"),
    ("a.svm", "0 1:1\n3 1:1", 3, "line 2: label 3"),
    ("a.svm", "2 2 2\n0 1:1", None, "declares 2 rows, but has 1"),
    ("a.svm", "1 2 2\n0 2:1", None, "line 2: .*2 declared features"),
    ("a.svm", "0 2000000000:1", None, "past the limit"),
    ("a.svm", "0 99999999999999999999:1", None, "past the limit"),
    ("a.svm", "1e300 1:1", None, "past the limit"),
    ("a.svm", "0 90000:1\n" * 600, None, "past the limit of 50,000,000"),
    ("a.svm", "900000000 5000 10\n0 1:1", None, "past the limit"),
    ("a.arff", "@attribute a real\n" * 9000 + "@data\n" + "{}\n" * 9000, 1, "past the limit of 50,000,000"),
    ("a.npz", CSV, None, "not a readable npz"),
    ("a.npz", npz(X=[[1]], labels=[[1]]), None, "one array called Y, but holds X, labels"),
    ("a.npz", npz(X=[[1]], Y=[[1], [0]]), None, "equal rows"),
    ("a.npz", npz(X=[[1]], Y=[[0.5]]), None, "row 1: .* is 0.5"),
    ("a.npz", npz(X=np.array([[{}]]), Y=[[1]]), None, "X must be a dense array of numbers"),
]


@pytest.mark.parametrize(("name", "content", "labels", "cause"), REFUSALS, ids=[case[3] for case in REFUSALS])
def test_refusals_name_the_cause(read, name, content, labels, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content, labels)


def test_npz_is_sized_from_its_headers(read):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in ("X.npy", "Y.npy"):
            with archive.open(name, "w") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**3)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="past the limit"):
        read("a.npz", buffer.getvalue())


def test_absent_and_oversized_files(tmp_path):
    with pytest.raises(MissingDataError, match="no file"):
        read_multilabel(tmp_path / "a.csv", 1)
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_multilabel(tmp_path / "a.csv", 1)


def test_an_option_that_would_be_ignored_is_an_error(read):
    with pytest.raises(InputError, match="for CSV files"):
        read("a.arff", ARFF, decimal=",")
