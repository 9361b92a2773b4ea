"""Formats, gaps and ambiguous files. test_csv.py has the spellings of CSV and the targets."""

import csv
import gzip
import json
import statistics
import subprocess
import sys

import attrs
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import UserError
from runner_plugins.data.csv import Csv
from runner_plugins.data.table import TableSource
from runner_plugins.data.tabular import parquet
from runner_plugins.data.tabular.formats import read_table
from tests import command
from tests.plugins.data import tiny_hub
from tests.plugins.data.samples import batch, everything, stored

RECORDS = [
    {"size": n * 1.125, "city": ["Köln", "Rome"][n % 2], "tame": n % 3 == 0, "y": n % 2}
    for n in range(20)
]
GAPS = (
    "mass,sex,y\n"
    + "".join(f"{n * n},{'fmm'[n % 3]},{'ab'[n % 2]}\n" for n in range(20))
    + "NA,NA,a\n,m,b\n5,?,a\n7,x,\n"
)


def source(tmp_path, text, **options):
    file = tmp_path / "d.csv"
    file.write_text(text, encoding="utf-8")
    return TableSource(**{"path": str(file), "target": "y"} | options)


def cells(tmp_path, text, **options):
    options = source(tmp_path, text, **options)
    table = read_table(tmp_path / "d.csv", [str(options.target)], options)
    return {column.name: column.texts() for column in table.columns}


def new_rows(tmp_path, text, splits, **options):
    (tmp_path / "new.csv").write_text(text, encoding="utf-8")
    return TableSource(**options).read_inputs(tmp_path / "new.csv", stored(splits.info))


def assert_same(splits, expected):
    assert splits.info == expected.info
    for name in ("train", "val", "test"):
        torch.testing.assert_close(
            batch(getattr(splits, name)), batch(getattr(expected, name)), rtol=0, atol=0
        )


def write(file, records):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), file)
    elif file.suffix == ".csv":
        with file.open("w", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    else:
        text = "".join(json.dumps(record) + "\n" for record in records)
        pack = gzip.compress if file.suffix == ".gz" else bytes
        file.write_bytes(pack(text.encode()))
    return str(file)


@pytest.mark.parametrize("name", ["d.jsonl", "d.txt", "d.jsonl.gz", "d.parquet"])
def test_every_format_gives_what_csv_gives(tmp_path, name):
    records = [*RECORDS, {"size": None, "city": None, "tame": True, "y": 1}]
    options = {"target": "y", "missing": "fill"}
    expected = Csv(path=write(tmp_path / "d.csv", records), **options).load()
    splits = TableSource(path=write(tmp_path / name, records), **options).load()
    assert_same(splits, expected)
    new = TableSource().read_inputs(tmp_path / name, stored(splits.info))
    assert sorted(batch(new.samples)[0].tolist()) == sorted(everything(expected)[0].tolist())


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.floats(-1e30, 1e30), min_size=6, max_size=6), st.sampled_from(["j", "parquet"]))
def test_typed_numbers_lose_no_digit(tmp_path_factory, values, suffix):
    file = tmp_path_factory.getbasetemp() / f"numbers.{suffix}"
    write(file, [{"x": value, "y": "ab"[n % 2]} for n, value in enumerate(values)])
    splits = TableSource(path=str(file), target="y", standardize=False).load()
    assert torch.equal(splits.train.inputs[:, 0], torch.tensor(values))


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet"])
def test_a_nested_column_matters_only_if_it_is_used(tmp_path, name):
    path = write(tmp_path / name, [record | {"tags": [1]} for record in RECORDS])
    with pytest.raises(UserError, match=r'column "tags": holds .*list.*data.ignore'):
        TableSource(path=path, target="y").load()
    assert TableSource(path=path, target="y", ignore=("tags",)).load().info.input_shape == (5,)
    with pytest.raises(UserError, match=r"data.delimiter: is for CSV"):
        TableSource(path=path, target="y", delimiter=";").load()


def test_json_keeps_labels_as_written_and_takes_keys_in_any_order(tmp_path):
    text = '{"x": 1, "y": 1.10}\n\n{"y": "007", "z": true}\n'
    assert cells(tmp_path, text) == {"x": ["1", ""], "y": ["1.10", "007"], "z": ["", "true"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": 1, "y": 0}\n{"x": 1, "y"', "line 2: can't be read as JSON"),
        ('{"x": 1, "y": 0}\n[1, 0]', "line 2: is not a JSON object"),
        ('{"x": 1, "x": 2, "y": 0}', "line 1: .*a key twice"),
        ('{"x": ' + "[" * 100_000, "line 1: can't be read as JSON"),
        ('{"x": "\\ud800", "y": 0}', "half of a Unicode character"),
        ('[{"x": 1, "y": 0}]', "one JSON array"),
        ('{"x": 1, "y": 0}\n{"y": 1}', 'line 2, column "x": is empty'),
    ],
    ids=range(7),
)
def test_faults_in_json_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        source(tmp_path, text).load()


def test_a_damaged_or_huge_parquet_file_is_refused(tmp_path, monkeypatch):
    file = tmp_path / "d.parquet"
    table = TableSource(path=write(file, RECORDS), target="y")
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "MAX_BYTES", 100)
        with pytest.raises(UserError, match="over the limit"):
            table.load()
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match="damaged Parquet file"):
        table.load()


def test_stray_quotes_between_tabs_stay_text(tmp_path):
    text = 'text\ty\n" it begins\t1\nplain\t0\nit ends "\t0\n"so" good\t1\n'
    assert cells(tmp_path, text)["text"] == ['" it begins', "plain", 'it ends "', '"so" good']
    assert cells(tmp_path, text, quotes=True)["y"] == ["0", "1"]


def test_stray_quotes_between_commas_need_the_key(tmp_path):
    text = 'text,y\n"it begins,1\nplain,0\nit ends",0\nfine,1\n'
    with pytest.raises(UserError, match=r"line 2: .*up to 4 .*data.quotes=false"):
        cells(tmp_path, text)
    assert cells(tmp_path, text, quotes=False)["y"] == ["1", "0", "0", "1"]
    assert cells(tmp_path, 'text,y\n"Well, now\nthen",1\n')["text"] == ["Well, now\nthen"]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (("1.1", "1.10", "2.0"), {}),
        (("1.1", "1.10", "2.0"), {"kind": "classification"}),
        (("1.10", "1.1"), {"classes": ("1.10", "1.1")}),
        (("007", "010", "120"), {}),
        (("007", "7"), {}),
        (("12345678901234567", "12345678901234568"), {}),
    ],
)
def test_labels_stay_as_written(tmp_path, labels, options):
    text = "x,y\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels)) * 4
    splits = source(tmp_path, text, standardize=False, **options).load()
    assert splits.info.class_names == labels
    inputs, targets = everything(splits)
    assert inputs[:, 0].tolist() == targets.tolist()


@pytest.mark.parametrize(
    "text", ["1,0,5.5\n0,7,2.5\n1,8,3.5\n", "cat,0,5.5\ndog,7,2.5\ncat,8,3.5\n"]
)
def test_a_sample_is_not_taken_for_the_header(tmp_path, text):
    with pytest.raises(UserError, match=r"line 1: .*looks like a sample.*data.header=false"):
        source(tmp_path, text, target=0).load()
    splits = source(tmp_path, text * 4, target=0, header=False, standardize=False).load()
    assert (
        sorted(everything(splits)[0].tolist()) == [[0, 5.5]] * 4 + [[7, 2.5]] * 4 + [[8, 3.5]] * 4
    )
    for new in ("1,9,0.5\n", "9;0,5\n"):
        assert batch(new_rows(tmp_path, new, splits).samples)[0].tolist() == [[9, 0.5]]
    with pytest.raises(UserError, match="has 1 column"):
        new_rows(tmp_path, "9\n", splits)
    with pytest.raises(UserError, match="ends with ','"):
        new_rows(tmp_path, "1,9,\n", splits)
    trailing = text.replace("\n", ",\n") * 4
    assert_same(
        source(tmp_path, trailing, target=0, header=False, standardize=False).load(), splits
    )


@pytest.mark.parametrize("lookalike", ["dog.", "\uff44og"])
def test_labels_that_look_alike_are_pointed_out(tmp_path, caplog, lookalike):
    source(tmp_path, "x,y\n" + "1,cat\n2,dog\n" * 4 + f"3,{lookalike}\n").load()
    assert f'line 10, column "y": "{lookalike}" and "dog" are read as two' in caplog.text


def test_full_width_digits_are_numbers_and_spreadsheet_errors_are_gaps(tmp_path):
    text = "x,y\n" + "\uff0d\uff11\uff0e\uff15,a\n2,b\n#DIV/0!,a\n" * 4
    splits = source(tmp_path, text, missing="drop", standardize=False).load()
    assert sorted(everything(splits)[0].tolist()) == [[-1.5]] * 4 + [[2]] * 4


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(st.text("ab1 \xa0", max_size=3), min_size=2, max_size=2), max_size=5))
def test_lines_without_quotes_are_trimmed_and_empty_ones_skipped(tmp_path_factory, written):
    text = "x,y\nfirst,row\n" + "".join(f"{x},{y}\n" for x, y in written)
    trimmed = [(x.strip(), y.strip()) for x, y in written if (x + y).strip()]
    read = cells(tmp_path_factory.getbasetemp(), text)
    assert list(zip(read["x"], read["y"], strict=True)) == [("first", "row"), *trimmed]


def test_numbers_may_name_columns(tmp_path):
    assert list(cells(tmp_path, "0,1,2\n5,3,1\n", target=2)) == ["0", "1", "2"]
    assert list(cells(tmp_path, "2,0,1\n5,3,1\n", target=2)) == ["2", "0", "1"]
    assert list(cells(tmp_path, "7.5,3,y\n5,3,a\n")) == ["7.5", "3", "y"]
    assert list(cells(tmp_path, "9,4\n5,3\n", target=4, header=True)) == ["9", "4"]


def test_a_named_delimiter_is_the_only_one(tmp_path):
    assert cells(tmp_path, "x y\n1,5 a\n", delimiter="space") == {"x": ["1,5"], "y": ["a"]}
    with pytest.raises(UserError, match=r"data.delimiter='::'"):
        TableSource(delimiter="::")


def test_a_named_encoding_is_used(tmp_path):
    (tmp_path / "d.csv").write_text("x,y\n" + "1,да\n2,нет\n" * 4, encoding="cp1251")
    table = TableSource(path=str(tmp_path / "d.csv"), target="y", encoding="cp1251")
    assert table.load().info.class_names == ("да", "нет")


def test_columns_that_differ_in_case_are_two(tmp_path):
    splits = source(tmp_path, "t,T,y\n" + "1,2,a\n3,4,b\n" * 4, standardize=False).load()
    assert batch(new_rows(tmp_path, "T,t\n2,1\n", splits).samples)[0].tolist() == [[1, 2]]
    with pytest.raises(UserError, match='needs both "t" and "T"'):
        new_rows(tmp_path, "t\n1\n", splits)


@pytest.mark.parametrize("text", ['"x","y"\n"u",1.5,"a"\n"v",2.5,"b"\n', "x,y\n1,1.5,a\n2,2.5,b\n"])
def test_row_names_without_a_header_cell_are_left_out(tmp_path, text):
    assert cells(tmp_path, text) == {"x": ["1.5", "2.5"], "y": ["a", "b"]}
    with pytest.raises(UserError, match="Choose from: x, y"):
        source(tmp_path, text, target="label").load()


def test_all_columns_with_text_among_numbers_are_named_at_once(tmp_path):
    with pytest.raises(UserError, match=r'"a": "A/5" is not a number.*\n.*"b": "D" is not'):
        source(tmp_path, "a,b,y\n1,2,p\nA/5,4,q\n5,D,p\n").load()


def test_a_number_cut_at_its_comma_is_no_row_name(tmp_path):
    with pytest.raises(UserError, match="line 2: has 3 cell"):
        cells(tmp_path, "x,y\n7,5,a\n3,25,b\n")


@pytest.mark.parametrize(
    ("last", "is_sample"),
    [
        ("average,3,a", True),
        ("average,9,c", True),
        ("average,1.5,all", False),
        ("Total,3,all", False),
        ("Total,9,", False),
    ],
)
def test_a_last_row_is_judged_by_more_than_its_first_word(tmp_path, last, is_sample):
    text = f"grade,x,y\nlow,1,a\nhigh,2,b\n{last}\n"
    if is_sample:
        assert cells(tmp_path, text)["grade"] == ["low", "high", "average"]
    else:
        with pytest.raises(UserError, match=r"line 4: .*not a sample"):
            cells(tmp_path, text)


def test_all_missing_cells_are_named_at_once(tmp_path):
    (tmp_path / "train.csv").write_text(GAPS)
    (tmp_path / "test.csv").write_text("mass,sex,y\n1,,a\n")
    with pytest.raises(UserError) as caught:
        TableSource(path=str(tmp_path), target="y").load()
    *problems, fix = str(caught.value).splitlines()
    assert [line.removeprefix(str(tmp_path))[1:] for line in problems] == [
        'train.csv, line 22, column "mass": "NA" is no value. Also missing in line(s) 23.',
        'train.csv, line 22, column "sex": "NA" is no value. Also missing in line(s) 24.',
        'train.csv, line 25, column "y": is empty.',
        'test.csv, line 2, column "sex": is empty.',
    ]
    assert "data.missing=drop" in fix and "data.missing=fill" in fix


def test_dropping_gives_the_table_without_those_rows(tmp_path, caplog):
    splits = source(tmp_path, GAPS, missing="drop").load()
    assert "dropped 4 of 24 rows" in caplog.text
    assert_same(splits, source(tmp_path, GAPS[: GAPS.index("NA")]).load())
    new = new_rows(tmp_path, "mass,sex\n,f\n3,m\n", splits, missing="drop")
    assert new.names == ["line 3"]
    with pytest.raises(UserError, match='line 2, column "mass": is empty'):
        new_rows(tmp_path, "mass,sex\n,f\n", splits)


def test_filling_uses_the_training_rows_only_and_travels_with_the_model(tmp_path):
    splits = source(tmp_path, GAPS, missing="fill", standardize=False).load()
    masses = [n * n for n in range(20)] + [None, None, 5]
    known = [masses[row] for row in splits.train.rows.tolist() if masses[row] is not None]
    median = statistics.median(known)
    assert median != statistics.median(filter(lambda mass: mass is not None, masses))
    assert splits.train.inputs[20:].tolist() == [[median, 0, 1], [median, 0, 1], [5, 0, 1]]
    new = new_rows(tmp_path, "mass,sex\nn/a,NA\n", splits)
    assert batch(new.samples)[0].tolist() == [[median, 0, 1]]


@pytest.mark.parametrize("missing", ["drop", "fill"])
def test_a_column_with_no_value_is_named(tmp_path, missing):
    text = "x,notes,y\n" + "1,,a\n2,,b\n" * 4
    with pytest.raises(UserError, match=r'"notes".*data.ignore'):
        source(tmp_path, text, missing=missing).load()


def test_na_beside_other_codes_is_a_category(tmp_path):
    text = "region,x,y\n" + "NA,1,a\nEU,2,b\n" * 4 + "EU,NA,b\n"
    splits = source(tmp_path, text, missing="drop").load()
    assert splits.info.preprocessing["columns"][0]["categories"] == ["eu", "na"]
    assert len(everything(splits)[1]) == 8


def test_a_missing_text_is_refused_or_left_empty(tmp_path):
    model = tiny_hub.text_classifier(tmp_path / "model")
    text = "review,y\n" + "good film,positive\nbad film,negative\n" * 4 + ",negative\n"
    table = source(tmp_path, text, pretrained=model)
    with pytest.raises(UserError, match='line 10, column "review": is empty'):
        table.load()
    splits = attrs.evolve(table, missing="fill").load()
    new = new_rows(tmp_path, "id,review\n1,\n", splits)
    assert new.samples[0][0]["attention_mask"].sum() == 2


def test_the_command_trains_on_gaps_and_predicts_on_them(tmp_path):
    (tmp_path / "d.csv").write_text(GAPS)
    data = ("data=table", "data.path=d.csv", "data.target=y", "data.missing=fill")
    run = command.run(tmp_path, *command.QUICK, *data).directory
    median = source(tmp_path, GAPS, missing="fill").load().info.preprocessing["columns"][0]["fill"]
    write(tmp_path / "new.parquet", [{"mass": None, "sex": None}, {"mass": median, "sex": "m"}])
    command.run(
        tmp_path, f"run={run}", "task=predict", "predict.input=new.parquet", "predict.output=o.csv"
    )
    gap, filled = csv.DictReader((tmp_path / "o.csv").read_text().splitlines())
    assert (gap["input"], filled["input"]) == ("row 1", "row 2")
    assert float(gap["confidence"]) == pytest.approx(float(filled["confidence"]))


def test_pyarrow_is_imported_only_to_read_a_table():
    code = (
        "import sys, runner_plugins.data.csv as source, runner_plugins.data.image_folder; "
        "source.Csv(); sys.exit('pyarrow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
