import errno
import os
import stat

import pytest

from pyro_disco.runtime.files import is_same_file, write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and pipes")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").write_bytes(b"old")
    return tmp_path / "model"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755])
def test_overwriting_through_a_link_keeps_the_link_and_the_mode(path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    link = path.with_name("link")
    link.symlink_to(path)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert is_same_file(link, path)
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.stat().st_mtime > 0


def test_a_new_file_has_the_usual_mode(path):
    write_atomically(path.with_name("new"), b"new")
    assert path.with_name("new").stat().st_mode == path.stat().st_mode


def test_overwriting_keeps_the_owner(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 1234, 5678)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_read_only_file_is_refused(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="model: it is read-only"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"


def test_a_pipe_and_a_folder_are_refused(tmp_path):
    os.mkfifo(tmp_path / "queue")
    with pytest.raises(OSError, match="queue: it is a pipe"):
        write_atomically(tmp_path / "queue", b"new")
    assert (tmp_path / "queue").is_fifo()
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        write_atomically(tmp_path, b"new")


@pytest.mark.parametrize(("step", "code"), [("open", errno.EACCES), ("fsync", errno.ENOSPC)])
def test_an_error_names_the_users_file_and_leaves_it_whole(path, monkeypatch, step, code):
    def fail(draft, *args, **options):
        raise OSError(code, os.strerror(code), draft)

    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        with pytest.raises(OSError, match=os.strerror(code)) as caught:
            write_atomically(path, b"new")
    assert caught.value.errno == code
    assert caught.value.filename == str(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"
