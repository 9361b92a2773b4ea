"""Several files that take their names together."""

from pathlib import Path

import pytest

from runner.system.atomic import atomic_files


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def write(folder, last, files):
    with atomic_files(folder, last=last) as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def test_a_folder_is_replaced_whole_and_its_neighbours_stay(tmp_path):
    (tmp_path / "notes").write_text("mine")
    write(tmp_path, "a", {"a/graph": "1", "a/stale": "1"})
    write(tmp_path, "a", {"a/graph": "2"})
    assert contents(tmp_path) == {"notes": "mine", "a/graph": "2"}


def test_a_failure_keeps_the_old_files(tmp_path):
    write(tmp_path, "graph", {"graph": "1", "weights": "1"})
    with pytest.raises(TypeError):
        write(tmp_path, "graph", {"graph": "2", "weights": None})
    assert contents(tmp_path) == {"graph": "1", "weights": "1"}
    assert len(list(tmp_path.iterdir())) == 2


def test_a_graph_never_lies_beside_other_weights_than_its_own(tmp_path, monkeypatch):
    write(tmp_path, "graph", {"graph": "1", "weights": "1"})
    seen, replace = [], Path.replace

    def watched(source, target):
        replace(source, target)
        seen.append({name: text for name, text in contents(tmp_path).items() if name[0] != "."})

    monkeypatch.setattr(Path, "replace", watched)
    write(tmp_path, "graph", {"graph": "2", "weights": "2"})
    assert seen == [{"weights": "2"}, {"graph": "2", "weights": "2"}]
