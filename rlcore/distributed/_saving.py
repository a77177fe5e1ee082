"""A saved buffer: a directory with an ordinary save of each shard, and a manifest naming them.

The shards' files have new names each time, so replacing the manifest commits all of them at once.
"""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from .._replay import files, ring
from ._client import Client

FORMAT, VERSION = "rlcore.distributed", 2
_MANIFEST = "manifest.json"
_SHARD_FILE = re.compile(r"shard-\d+-[0-9a-f]{8}\.zip")


def _remove_all_but(folder: Path, names: list[str]) -> None:
    for file in folder.iterdir():
        if _SHARD_FILE.match(file.name) and file.name not in names:
            file.unlink(missing_ok=True)


def write(folder: Path, client: Client, settings: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    with files.locked(folder):  # another save would take these files for leftovers
        earlier = read(folder)[1] if (folder / _MANIFEST).exists() else []
        kept, tag = [file.name for file in earlier], uuid.uuid4().hex[:8]
        names = [f"shard-{shard}-{tag}.zip" for shard in range(client.blueprint.shards)]
        paths = [str(folder / name) for name in names]
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "options": client.blueprint.options.to_dict(),
            "settings": settings,
            "files": names,
        }
        try:
            client.ask_each("save", paths)
            if not all(map(os.path.isfile, paths)):
                raise OSError(f"{folder} must be on a file system that all nodes share")
            with files.replacing(folder / _MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1).encode())
        except Exception:
            _remove_all_but(folder, kept)
            raise
        client.blueprint.notes.put("files", paths)
        _remove_all_but(folder, names)


def read(folder: Path) -> tuple[ring.Options, list[Path], dict[str, Any]]:
    """Return the options, the shards' files and the handle's settings."""
    manifest = files.read_manifest(folder, (folder / _MANIFEST).read_bytes(), FORMAT, VERSION)
    with files.reading(folder):
        names = manifest["files"]
        if not names or not all(map(_SHARD_FILE.fullmatch, names)):
            raise ValueError(f"it names the files {names}")
    return manifest["options"], [folder / name for name in names], manifest["settings"]


def load_shards(client: Client, paths: list[Path]) -> None:
    """Have each shard of a new buffer load its file."""
    names, notes = [str(path) for path in paths], client.blueprint.notes
    for answer in client.ask_each("load", names):
        if answer.result is not None:
            notes.put("fields", answer.result)
    notes.put("files", names)
