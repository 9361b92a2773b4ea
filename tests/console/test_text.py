import logging
import os
import subprocess
import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from runner.console import ConsoleHandler, print_error
from runner.console.table import print_table
from runner.console.text import escape_controls, shell_command

CODES = "\x1b[2J\x9b0m\x07\r\u202e"
SPELT_OUT = r"\x1b[2J\x9b0m\x07\r\u202e"


@settings(derandomize=True)
@given(st.text(st.characters(max_codepoint=0x100) | st.just("\udcff")))
def test_only_line_feeds_and_tabs_are_left_of_the_controls(text):
    escaped = escape_controls(text)
    assert {c for c in escaped if unicodedata.category(c) in ("Cc", "Cs")} <= {"\n", "\t"}
    assert escaped == text or not text.isprintable()


def test_the_log_errors_and_tables_spell_codes_out(capsys):
    for level in (logging.INFO, logging.WARNING):
        ConsoleHandler().emit(logging.LogRecord("x", level, "", 0, "class %s", (CODES,), None))
    print_error(f"Error: {CODES}\n  second line")
    print_table([CODES], [[f"[red]{CODES}\nsame cell"]])
    out, err = capsys.readouterr()
    assert err == f"Warning: class {SPELT_OUT}\nError: {SPELT_OUT}\n  second line\n"
    assert out.startswith(f"class {SPELT_OUT}\n") and out.count(SPELT_OUT) == 3
    assert rf"[red]{SPELT_OUT}\nsame cell" in out


def test_bash_reads_a_printed_command_back():
    words = [r"name=a\${x}", "it's $HOME `id`", f"é'\\ {CODES}1", "two\nlines\t", "\udcffa", ""]
    line = shell_command(["printf", r"%s\0", *words])
    assert line.isprintable()
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]
