import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from kcompile.runtime import cache

KEY = cache.key("some IR", "x86-64")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_an_entry_is_made_once():
    assert cache.cached(KEY, lambda: b"first") == b"first"
    assert cache.cached(KEY, lambda: b"second") == b"first"


def test_keys_tell_where_their_parts_end():
    assert cache.key("ab", "c") != cache.key("a", "bc")


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"!", lambda data: b""])
def test_a_corrupt_entry_is_made_again(folder, damage):
    cache.store(KEY, b"code")
    [entry] = files(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached(KEY, lambda: b"again") == b"again"
    assert cache.load(KEY) == b"again"


def test_an_unusable_folder_costs_only_a_recompile(folder):
    folder.write_text("a file is in the way")
    assert cache.cached(KEY, lambda: b"code") == b"code"
    assert cache.load(KEY) is None


def test_entries_are_private_and_others_are_not_trusted(folder):
    cache.store(KEY, b"code")
    [entry] = files(folder)
    assert not (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077
    entry.parent.chmod(0o777)
    assert cache.load(KEY) is None


def test_the_least_recently_used_entry_goes_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 2500)
    old, used, new = ("0" * 63 + digit for digit in "123")
    cache.store(used, bytes(1000))
    cache.store(old, bytes(1000))
    for entry in files(folder):
        os.utime(entry, (1, 1))
    cache.load(used)
    cache.store(new, bytes(1000))
    assert {entry.name for entry in files(folder)} == {used, new}


def test_a_reader_never_sees_half_an_entry():
    def write_then_read(byte):
        cache.store(KEY, bytes([byte]) * 100_000)
        return cache.load(KEY)

    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(write_then_read, range(40)):
            assert len(data) == 100_000 and len(set(data)) == 1


def test_a_writer_that_dies_leaves_nothing(folder, monkeypatch):
    def die(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "link", die)
    with pytest.raises(KeyboardInterrupt):
        cache.store(KEY, b"code")
    assert not files(folder)


def test_without_nameless_files_entries_are_still_kept(folder, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    cache.store(KEY, b"code")
    assert cache.load(KEY) == b"code" and len(files(folder)) == 1


def test_what_an_earlier_release_left_is_swept(folder):
    cache.store(KEY, b"code")
    [entry] = files(folder)
    entry.with_name(f"{KEY}.x1y2.partial").write_bytes(b"co")
    cache.store(KEY, b"code")
    assert files(folder) == [entry]
