import csv
import io

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import UserError
from runner_plugins.data.csv import Csv
from runner_plugins.data.tabular.columns import Column
from runner_plugins.data.tabular.formats import read_table
from runner_plugins.data.tabular.numbers import both_readings
from tests.plugins.data import tiny_hub
from tests.plugins.data.samples import batch, everything, stored

BODY = "1234.5,Köln,cat\n-0.25,Rome,dog\n" * 5
CLEAN = "net size,city,label\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def load(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "d.csv").write_bytes(text.encode(encoding))
    return Csv(**{"path": str(tmp_path / "d.csv"), "target": "label"} | options).load()


def rows(splits):
    return sorted(torch.column_stack(everything(splits)).tolist())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (GERMAN, "cp1252"),
        ("sep=;\n" + GERMAN.replace("1234", "1.234"), "utf-8"),
        (CLEAN.replace("1234.5", '"1,234.50"').replace("-0.25", "\u221225%"), "utf-8"),
        (CLEAN.replace("1234.5", "$1 234.5").replace("-0.25", "(2.5e-1)"), "utf-8"),
        (CLEAN.replace("\n", "\n\n,,\n"), "utf-8"),
        ("Pets, by label,\nlabel,,\n\n" + CLEAN, "utf-8"),
        (" Net_Size , CITY , Label \n" + BODY.replace(",", " , "), "utf-8"),
        (CLEAN.replace("\n", ",,\n") + "# exported today\n", "utf-8"),
        (CLEAN.replace("dog\n", "dog\nnet size,city,label\n", 1), "utf-8"),
        ("".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())), "utf-8"),
        (CLEAN.replace("Köln", "KO\u0308LN", 1), "utf-8"),
    ],
    ids=range(14),
)
def test_ordinary_files_give_the_clean_result(tmp_path, text, encoding):
    splits = load(tmp_path, text, encoding, standardize=False)
    assert rows(splits) == [[-0.25, 0, 1, 1]] * 5 + [[1234.5, 1, 0, 0]] * 5
    assert splits.info.class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + ",Rome,dog", 'line 12, column "net size": is empty'),
        (CLEAN + "NaN,Rome,dog", 'line 12, column "net size": "NaN" is no value'),
        (CLEAN + "1,,dog", 'line 12, column "city": is empty'),
        (CLEAN + "1,Rome,NA", 'line 12, column "label": "NA" is no value'),
        (CLEAN + "1o,Rome,dog", 'line 12, .*"1o" is not a number'),
        (CLEAN + "1e99,Rome,dog", "line 12, .*too large"),
        (CLEAN + "1,Rome,Dog", "line 12, .*only in case"),
        (CLEAN + "1,5,Rome,dog", "line 12: has 4 cell"),
        (CLEAN + "1,Rome", "line 12: has 2 cell"),
        (CLEAN + '1,Rome,"dog\n2,Rome,dog\n', "line 12: .*Close its quotes"),
        (CLEAN + "Total,2,10", "line 12: .*not a sample"),
        (GERMAN + "0.5;Rome;dog", 'line 12, .*"0.5" is not a number with a decimal comma'),
        ("a;label\n1.234;x\n5;y", 'line 2, .*"1.234" may be 1.234 or 1234'),
        ('a,label\n"1,234",x\n5,y', 'line 2, .*"1,234" may be 1234 or 1.234'),
        (CLEAN.replace("label", "labl"), 'no column "label". Did you mean "labl"'),
        (CLEAN.replace("city", "label"), "two columns"),
        (CLEAN.replace("city", ""), "column 2 has no name"),
        (CLEAN.replace("dog", "cat"), "only class"),
        ("a,label\n", "no rows"),
        ("\n", "is empty"),
        ("a,label\n1,x\n2,y", "too few samples"),
        ("id,label\n" + "".join(f"u{n},{n % 2}\n" for n in range(30)), r"data.ignore=\[id\]"),
        ("a,label\n" + "".join(f"1,{n % 30}\n" for n in range(90)), "classes or amounts"),
        ("a,label\n" + "".join(f"1,{n} kg\n" for n in range(90)), "Check data.target"),
    ],
    ids=lambda value: value[-14:],
)
def test_faults_are_named_with_their_place(tmp_path, text, message):
    with pytest.raises(UserError, match=f"d.csv.*{message}"):
        load(tmp_path, text)


@pytest.mark.parametrize("target", ["dog", "1234.5"])
def test_a_cell_is_not_taken_for_the_header(tmp_path, target):
    with pytest.raises(UserError, match="Choose from: net size, city, label"):
        load(tmp_path, CLEAN, target=target)


@pytest.mark.parametrize(
    ("other", "decimal", "value"),
    [("1", "point", 1.5), ("1", "comma", 1500), ("0,5", None, 1500), ("0.5", None, 1.5)],
)
def test_an_unclear_number_follows_the_option_or_the_file(tmp_path, other, decimal, value):
    text = "a;b;label\n" + f"1.500;{other};x\n1.500;{other};y\n" * 3
    assert rows(load(tmp_path, text, decimal=decimal, standardize=False))[0][0] == value


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.floats(-1e12, 1e12), st.sampled_from([".2f", ",.3f", ",.0f", "e"]))
def test_formatted_numbers_come_back(value, form):
    text, expected = format(value, form), float(format(value, form.lstrip(",")))
    cells = pa.array([text, text.translate(str.maketrans(".,", ",.")), f"${text}"])
    values = both_readings(Column("f", "x", cells, np.arange(3)))
    assert values[0, 0] == values[1, 1] == values[2, 0] == expected


_cells = st.text('ab,;"\t\n é', max_size=5).map(lambda cell: f"<{cell}>")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(_cells, _cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, written, delimiter):
    buffer, file = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(buffer, delimiter=delimiter).writerows([("x", "y"), *written])
    file.write_bytes(buffer.getvalue().encode())
    table = read_table(file, ["y"], Csv())
    assert list(zip(table.column("x").texts(), table.column("y").texts(), strict=True)) == written


@pytest.mark.parametrize(
    ("labels", "options", "names", "targets"),
    [
        ("10 2 2.0", {}, ("2", "10"), {0, 1}),
        ("0.5 2 -3", {}, None, {0.5, 2, -3}),
        ("10 2 2", {"kind": "regression"}, None, {2, 10}),
        ("0.5 2 2", {"kind": "classification"}, ("0.5", "2"), {0, 1}),
        ("1 2 more", {"kind": "classification"}, ("1", "2", "more"), {0, 1, 2}),
        ("a c c", {"classes": ("c", "b", "a")}, ("c", "b", "a"), {0, 2}),
        ("1 3 3", {"classes": (0, 1, 2, 3)}, ("0", "1", "2", "3"), {1, 3}),
    ],
)
def test_targets(tmp_path, labels, options, names, targets):
    text = "a,label\n" + "".join(f"1,{label}\n" for label in labels.split() * 4)
    splits = load(tmp_path, text, **options)
    assert splits.info.class_names == names
    assert set(everything(splits)[1].flatten().tolist()) == targets


def test_statistics_come_from_training_rows_only(tmp_path):
    text = "id,a,zip,label\n" + "".join(f"u{n},{n**3},{n % 3},{n % 2}\n" for n in range(40))
    splits = load(tmp_path, text, ignore=("ID",), categorical=("zip",))
    assert splits.info.input_shape == (4,)
    std, mean = torch.std_mean(batch(splits.train)[0][:, 0], correction=0)
    assert (std, mean) == pytest.approx((1, 0), abs=1e-6)


def test_a_folder_gives_the_splits_and_an_unseen_label_is_named(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "Test.csv").write_text("label;city;net size\ndog;Rome;7,5\n")
    source = Csv(path=str(tmp_path), target="label", standardize=False)
    assert torch.column_stack(batch(source.load().test)).tolist() == [[7.5, 0, 1, 1]]
    (tmp_path / "Test.csv").write_text("label;city;net size\nemu;Rome;7,5\n")
    with pytest.raises(UserError, match=r'Test.csv, line 2, .*"emu" is not in the training data'):
        source.load()


def test_new_rows_are_prepared_from_the_stored_info(tmp_path, caplog):
    splits, new = load(tmp_path, CLEAN), tmp_path / "new.csv"
    new.write_text("note;City;net size\nx;Rome;-0,25\n\ny;Oslo;-0,25\n")
    read = Csv().read_inputs(new, stored(splits.info))
    inputs, targets = batch(splits.train)
    assert torch.equal(read.samples[0][0], inputs[targets == 1][0])
    assert read.names == ["line 2", "line 4"]
    assert read.samples[1][0][1:].tolist() == [0, 0] and 'line 4, column "City"' in caplog.text
    new.write_text("city\nRome\n")
    with pytest.raises(UserError, match='no column "net size"'):
        Csv().read_inputs(new, splits.info)


def test_text_takes_the_models_tokens_and_label_order(tmp_path):
    model = tiny_hub.text_classifier(tmp_path / "model")
    text = "review,label\n" + "good film,positive\nvery bad film,negative\n" * 4
    splits = load(tmp_path, text, pretrained=model)
    assert splits.info.class_names == ("POSITIVE", "NEGATIVE")
    inputs, targets = everything(splits)
    assert inputs["input_ids"][targets == 0].tolist() == [[2, 5, 7, 3, 0, 0, 0, 0]] * 4
    assert inputs["attention_mask"][targets == 1].sum(1).tolist() == [5] * 4
    (tmp_path / "new.csv").write_text("review\n" + "a " * 20)
    new = Csv().read_inputs(tmp_path / "new.csv", stored(splits.info))
    assert new.samples[0][0]["input_ids"].tolist() == [2, 9, 9, 9, 9, 9, 9, 3]

    text = text.replace("positive", "up").replace("negative", "down")
    with pytest.raises(UserError, match=r'line 2, .*"up" is not one of the 2 labels'):
        load(tmp_path, text, pretrained=model)
    listed = load(tmp_path, text, pretrained=model, classes=("up", "down"))
    assert torch.equal(everything(listed)[1], targets)
