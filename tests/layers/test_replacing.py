"""What `save` does to the file that it replaces, and to the folder around it."""

import os
import stat

import numpy as np
import pytest

from chainrax.layers import load, save

MODEL = {"w": np.ones(3, "f4")}


def during_a_save(path, action, monkeypatch):
    """Run `action` once the contents are written, and before they take their place."""

    def instead(_):
        monkeypatch.undo()
        action()

    monkeypatch.setattr(os, "fsync", instead)
    save(path, MODEL)


def modes(folder):
    return [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions_throughout(tmp_path, mode, monkeypatch):
    save(path := tmp_path / "model", MODEL)
    path.chmod(mode)
    seen = []
    during_a_save(path, lambda: seen.extend(modes(tmp_path)), monkeypatch)
    assert seen + modes(tmp_path) == [mode] * 3


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "other").touch()
    save(tmp_path / "model", MODEL)
    assert len(set(modes(tmp_path))) == 1


def test_a_pipe_is_left_alone_and_a_link_is_followed(tmp_path):
    pipe, link = tmp_path / "pipe", tmp_path / "link"
    os.mkfifo(pipe)
    link.symlink_to(pipe)
    for path in pipe, link:
        with pytest.raises(OSError, match=f"{path.name} is a pipe"):
            save(path, MODEL)
    assert pipe.is_fifo()
    pipe.unlink()
    save(link, MODEL)
    assert (link.is_symlink(), pipe.is_file()) == (True, True)


def test_leftovers_are_cleared_and_nothing_else(tmp_path):
    others = {".model.notes.partial", ".other.0123abcd.partial", ".model.0123abcd"}
    for name in *others, ".model.0123abcd.partial":
        (tmp_path / name).write_bytes(b"half of a model")
    just_opened, long_empty = (tmp_path / f".model.{k * 8}.partial" for k in "ab")
    just_opened.touch()
    long_empty.touch()
    os.utime(long_empty, (0, 0))
    save(tmp_path / "model", MODEL)
    assert set(os.listdir(tmp_path)) == {*others, "model", just_opened.name}


def test_a_save_does_not_clear_one_that_is_running(tmp_path, monkeypatch):
    path = tmp_path / "model"
    during_a_save(path, lambda: save(path, {"w": np.zeros(3, "f4")}), monkeypatch)
    assert load(path, MODEL)["w"].all()
    assert os.listdir(tmp_path) == ["model"]
