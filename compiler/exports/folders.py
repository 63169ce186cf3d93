"""An export on disk: `manifest.json`, and the files that it lists with their digests. docs/export.md has the format."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kcompile.errors import Error, message

FORMAT, VERSION, MANIFEST = "kcompile export", 1, "manifest.json"
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class NotAnExport(Error, ValueError):
    """A folder is not an export, or not one that this release can read."""


class Occupied(Error, FileExistsError):
    """Writing there would destroy something that is not an export."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _own_digest(manifest: Mapping[str, Any]) -> str:
    others = {key: value for key, value in manifest.items() if key != "sha256"}
    return _digest(json.dumps(others, sort_keys=True, separators=(",", ":")).encode())


def _manifest(folder: Path) -> dict[str, Any]:
    """Of any version."""
    try:
        found = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        why = f"it has no {MANIFEST}" if folder.is_dir() else "it is a file" if folder.exists() else "it does not exist"
        raise NotAnExport(message(f"{folder} is not an export: {why}")) from None
    except (ValueError, RecursionError, IsADirectoryError) as error:
        raise NotAnExport(message(f"{folder / MANIFEST} is truncated or damaged", details=[str(error)])) from None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise NotAnExport(message(f"{folder} is not an export: its {MANIFEST} is not kcompile's"))
    return found


def read(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The manifest and the object file, if the export is as it was written."""
    manifest, advice = _manifest(folder), ["Copy it again, or export it again."]
    if type(version := manifest.get("version")) is int and version > VERSION:
        what = f"{folder} has version {version} of the format, and this kcompile reads up to version {VERSION}"
        raise NotAnExport(message(what, details=["Upgrade kcompile."]))
    if manifest.get("sha256") != _own_digest(manifest):
        raise NotAnExport(message(f"{folder / MANIFEST} has been altered since it was exported", details=advice))
    files = {}
    for name in (f"{manifest['name']}.o", f"{manifest['name']}.h"):
        path, expected = folder / name, manifest["files"][name]
        if not path.is_file():
            raise NotAnExport(message(f"{path} is missing", details=advice))
        data = files[path.suffix] = path.read_bytes()
        if len(data) < expected["bytes"]:
            what = f"{path} is truncated: it has {len(data):,} of its {expected['bytes']:,} bytes"
            raise NotAnExport(message(what, details=advice))
        if _digest(data) != expected["sha256"]:
            raise NotAnExport(message(f"{path} has been altered since it was exported", details=advice))
    return manifest, files[".o"]


def check_free(folder: Path) -> None:
    """An export may take the place of nothing, of an empty folder, or of one that holds an export and no more."""

    def refuse(why: str) -> Occupied:
        return Occupied(message(f"{why}, so it is left alone", details=["Export to a folder of its own."]))

    if folder.resolve() == Path.cwd():
        raise refuse(f"{folder} is the working directory")
    if folder.exists() and not folder.is_dir():
        raise refuse(f"{folder} is a file")
    if present := set(os.listdir(folder)) if folder.exists() else set():
        try:
            listed = _manifest(folder).get("files")
        except NotAnExport:
            raise refuse(f"{folder} is not empty, and is not an export") from None
        if others := sorted(present - {MANIFEST, *(listed if isinstance(listed, dict) else ())}):
            raise refuse(f"{folder} holds {others[0]}, which is not part of its export")


def write(folder: Path, described: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """The files are made beside the folder, and then take its place in one step."""
    listed = {name: {"bytes": len(data), "sha256": _digest(data)} for name, data in files.items()}
    manifest = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **described, "files": listed}))
    text = json.dumps(manifest | {"sha256": _own_digest(manifest)}, indent=1) + "\n"
    place = folder.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    draft = place.with_name(f".kcompile-{uuid.uuid4().hex}")
    draft.mkdir()
    try:
        for name, data in {**files, MANIFEST: text.encode()}.items():
            with open(draft / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        check_free(folder)
        if place.exists():
            shutil.copymode(place, draft)
            _exchange(draft, place)
        else:
            draft.rename(place)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _exchange(draft: Path, place: Path) -> None:
    """Linux swaps two folders at once. Elsewhere the old one steps aside, and comes back if the new one cannot move."""
    with contextlib.suppress(AttributeError):
        paths = _AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(place)
        if ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0:
            return
    aside = place.rename(draft.with_name(f"{draft.name}.old"))
    try:
        draft.rename(place)
    except BaseException:
        aside.rename(place)
        raise
    aside.rename(draft)
