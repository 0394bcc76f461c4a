"""A batch on disk. A picture counts as done once its whole file is there and its record follows it."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image

from ccs_diffusion.files import PARTIAL, replacing, write_atomically

FORMAT, VERSION = "ccs_diffusion.batch", 1
RECORDS, TEXTS = "metadata.jsonl", "texts.jsonl"


def png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _whole(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            image.verify()
    except OSError, SyntaxError:
        return False
    return True


class Folder:
    """Processes may share one."""

    def __init__(self, out: Path, identity: Mapping[str, Any]) -> None:
        """Start the batch that `identity` describes, or make sure that it is the one already there."""
        self.images, self.journal, manifest = out / "images", out / "images" / RECORDS, out / "batch.json"
        self.lock, identity = FileLock(out / ".lock"), json.loads(json.dumps(identity))
        self.images.mkdir(parents=True, exist_ok=True)
        with self.lock:
            if (
                foreign(manifest)
                or (out / TEXTS).exists()
                or any(
                    path.suffix != PARTIAL and path.stat().st_size for path in self.images.iterdir() if path.exists()
                )
            ):
                require_same(manifest, identity)
            else:  # nothing is drawn yet, so a command that failed can be mended and run again
                claim(manifest, identity)
        self._manifest, self._identity = manifest, identity

    def add(self, images: Sequence[Image.Image], records: Sequence[Mapping[str, Any]]) -> None:
        files = list(map(png, images))
        with self.lock:
            require_same(self._manifest, self._identity)  # another command may have claimed the empty folder since
            for file, record in zip(files, records, strict=True):
                write_atomically(self.images / record["file_name"], file)
            with self.journal.open("a", encoding="utf-8") as journal:
                journal.write("".join(json.dumps(record) + "\n" for record in records))

    def _lines(self) -> Iterator[tuple[str, int, bytes]]:
        with self.journal.open("rb") as journal:
            for line in iter(journal.readline, b""):
                with suppress(ValueError, KeyError, TypeError):  # cut short by a kill or a full disk
                    yield str(json.loads(line)["file_name"]), journal.tell() - len(line), line

    def tidy(self, names: Sequence[str], verify: bool) -> set[str]:
        """Leave one record, in order, for each of the named pictures that is done, and return those names."""
        with self.lock:
            starts = {name: start for name, start, _ in self._lines()} if self.journal.exists() else {}
            done = [name for name in names if name in starts and (not verify or _whole(self.images / name))]
            if self.journal.exists():
                with replacing(self.journal) as tidied, tidied.open("wb") as new, self.journal.open("rb") as old:
                    for name in done:
                        old.seek(starts[name])
                        new.write(old.readline().rstrip() + b"\n")
            for path in [*self.images.glob(f".*{PARTIAL}"), *self.images.parent.glob(f".*{PARTIAL}")]:
                path.unlink()
        return set(done)


def foreign(manifest: Path) -> bool:
    return manifest.exists() and FORMAT.encode() not in manifest.read_bytes()


def claim(manifest: Path, identity: Mapping[str, Any]) -> None:
    write_atomically(manifest, json.dumps({"format": FORMAT, "version": VERSION} | dict(identity)).encode())


def require_same(manifest: Path, identity: Mapping[str, Any]) -> None:
    out, elsewhere = manifest.parent, "Choose another output folder"
    try:
        before = json.loads(manifest.read_text("utf-8"))
        version = int(before["version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise FileExistsError(f"{out} holds other files, and no readable batch.json. {elsewhere}.") from error
    if version > VERSION:
        raise FileExistsError(f"{out} has format version {version}, newer than {VERSION}. Upgrade ccs_diffusion.")
    for key, now in identity.items():
        if before.get(key) != now:
            raise FileExistsError(
                f"{out} holds a batch with other {key}: {json.dumps(before.get(key)):.300} there, and "
                f"{json.dumps(now):.300} now. {elsewhere}, or repeat the first command to finish it."
            )


def records(out: Path) -> Iterator[dict[str, Any]]:
    with (out / "images" / RECORDS).open(encoding="utf-8") as journal:
        yield from map(json.loads, journal)
