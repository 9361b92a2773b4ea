import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import UserError
from runner.parsing.text import decode, read_text

TEXT = "name,città\nZoë,“Köln” €5\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, newline, pack):
    (tmp_path / "f").write_bytes(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert read_text(tmp_path / "f") == TEXT


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.text(st.characters(categories=["L", "N", "P", "S", "Zs"])),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_unicode_text_survives(text, encoding):
    assert decode(text.encode(encoding), "f") == text


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.text("abcXY 0123.,;:\n", min_size=1),
    st.sampled_from(["", "é", "€", "ü"]),
    st.sampled_from(["cp1252", "utf-16-le", "utf-16-be"]),
)
def test_western_text_without_a_mark_survives(text, accent, encoding):
    text = f"name,x{accent}\n{text}"
    assert decode(text.encode(encoding), "f") == text


def test_only_a_guessed_encoding_is_said_aloud(caplog):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        decode(TEXT.encode(encoding), "f")
    assert not caplog.text
    assert decode(b"a\ncaf\xe9", "f") == "a\ncafé"
    assert "read as cp1252" in caplog.text and "data.encoding" in caplog.text


@pytest.mark.parametrize(("text", "encoding"), [("Жилищ", "cp1251"), ("日本語", "shift_jis")])
def test_a_named_encoding_is_used_without_a_warning(caplog, text, encoding):
    assert decode(text.encode(encoding), "f", encoding) == text
    assert not caplog.text
    with pytest.raises(UserError, match=r"f: .* not in data.encoding=utf-8"):
        decode(text.encode(encoding), "f", "utf-8")
    for wrong in ("klingon", "zip"):
        with pytest.raises(UserError, match=rf"data.encoding={wrong}: is not a text encoding"):
            decode(text.encode(encoding), "f", wrong)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\n、。".encode("shift_jis"), "can't be told.*data.encoding"),
        ("abc".encode("utf-16")[:-1], "is damaged"),
        (b"some\nlonger text\x00 here", "line 2: has the control character"),
        (b"some\n\x01\x02\x03 text", "line 2: has the control character"),
        (b"text " * 100 + b"\x00", "line 1: has the control character"),
        (b"PK\x03\x04....", "Office file"),
        (gzip.compress(b"text" * 100)[:-9], "gzip file is damaged"),
        (b"a" * 1001, "limit of 1,000 bytes"),
        (gzip.compress(b"a" * 1001), "limit of 1,000 bytes"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "f", 1000)


def test_a_stray_control_character_stays_text():
    text = "A sentence as the web has it.\n" * 20 + "Japan\x12s economy\n"
    assert decode(text.encode(), "f") == text


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(UserError, match="can't be read"):
            read_text(path)
