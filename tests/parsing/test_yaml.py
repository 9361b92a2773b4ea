import io
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner.errors import UserError
from runner.parsing.yaml import MAX_BYTES, load_yaml, read_yaml_text

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
DEEP_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.10: 1\n0.1: 2", {"0.10": 1, "0.1": 2}),
        ("{on: 1, no: 2, null: 3}", {"on": 1, "no": 2, "null": 3}),
        ("010: a\n1_0: b\n10: c\n1e3: d", {"010": "a", "1_0": "b", 10: "c", "1e3": "d"}),
        ("é😀: {&k 1.0: x}", {"é😀": {"1.0": "x"}}),
        ("a: 1e-3\nb: 1.5E3\nc: 2024-01-02", {"a": 0.001, "b": 1500.0, "c": "2024-01-02"}),
        ("a: &a {x: 1, y: 1}\nb: {<<: *a, y: 2}", {"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 2}}),
        ("a: '010'\nb: 0\nc: 00:12:00:00", {"a": "010", "b": 0, "c": "00:12:00:00"}),
        ("---\na: 'C:\\new'\n...\n", {"a": "C:\\new"}),
    ],
)
def test_we_and_omegaconf_read_what_was_meant(tmp_path, text, expected):
    path = tmp_path / "c.yaml"
    path.write_text(text, encoding="utf-16", newline="\r\n")
    for source in (path, str(path), io.StringIO(text), io.BytesIO(path.read_bytes())):
        assert load_yaml(source) == expected
    assert OmegaConf.to_container(OmegaConf.create(read_yaml_text(path))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", 'line 3: the key "a" is already on line 1'),
        ("0: 1\n0: 2", "line 2: .*already"),
        ("a: !!python/object/apply:pathlib.Path [x]", "could not determine a constructor"),
        ("a: !!map x", "does not fit"),
        ("0: 1\n'0': 2", "line 2: .*already"),
        ("a:\n\tb: 1", "line 2: has a tab"),
        ("a:\n\xa0\xa0b: 1", "line 2: .*U\\+00A0"),
        ("“head”: null", "curly quotes"),
        ("a: {bits:4}", "space after a colon"),
        ("a: {sparsity: 0,5}", "point in a number"),
        ("a: 010", "octal"),
        ("a: 1:30", "base 60"),
        ('a: "C:\\new"', "single quotes"),
        ('a: "data\\images"', "single quotes"),
        ("*.fc: 1", "in quotes"),
        ("*head: 1", "quote it"),
        ("a: 1\n---\na: 2", "line 2: starts a second document"),
        ("a: [1\nb: 2", "begins on line 1"),
        ("a: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a: !!int x", "does not fit"),
        ("a: \x1b", "control character"),
        ("a: &a [*a]", "no finished anchor"),
        (BOMB, "limit of 20,000"),
        (DEEP_ALIASES, "limit of 32 levels"),
        ("[" * 100_000, "limit of 32 levels"),
        ("#" * (MAX_BYTES + 1), "limit of 1,048,576 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_what_would_be_misread_is_named(tmp_path, text, message):
    path = tmp_path / "c.yaml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        read_yaml_text(path)
    with pytest.raises(UserError, match=message):
        load_yaml(io.StringIO(text))


@pytest.mark.parametrize("before", ["", "\ufeff", "# Mine\n", "---\n"])
def test_the_package_header_comes_first(tmp_path, before):
    (tmp_path / "c.yaml").write_text(before + "# @package _global_\na: 1\n", encoding="utf-8")
    assert read_yaml_text(tmp_path / "c.yaml").startswith("# @package _global_\n")


_words = st.text("abno01._-:* ", min_size=1, max_size=5)
_trees = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | _words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_words, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(_trees, st.booleans())
def test_whatever_pyyaml_writes_comes_back(tree, flow):
    assert load_yaml(io.StringIO(yaml.safe_dump(tree, default_flow_style=flow))) == tree


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("a0.:-,[]{}*&!?<=|'\" \n\t", max_size=12))
def test_any_text_is_read_or_refused_by_name(text):
    try:
        load_yaml(io.StringIO(text))
    except UserError as error:
        assert str(error).startswith("the YAML stream")


def test_reading_a_config_does_not_import_torch():
    code = "import sys, runner.parsing.yaml; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
