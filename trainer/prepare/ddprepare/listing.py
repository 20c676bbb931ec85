"""Which videos there are, and their captions."""

import csv
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ddprepare import Refusal

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv", ".ogv"),
}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp"}
VIDEO_FIELDS = ("video", "video_path", "media_path", "file_name", "filename", "file", "path")
CAPTION_FIELDS = ("caption", "prompt", "text", "description")
LISTS = ("metadata.csv", "metadata.jsonl", "videos.txt")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")  # beside videos.txt
MAX_TEXT_BYTES = 256 << 20
MAX_CAPTION_LENGTH = 100_000
MAX_CLIPS = 500_000  # whose index ddtrain still reads
INDEX_BYTES_PER_CLIP = 300  # besides its name and caption
MAX_LINES_BEFORE_HEADER = 1000
READ_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Source:
    name: str  # as the user knows it
    folder: Path
    caption: str

    @property
    def path(self) -> Path:
        return self.folder / os.path.expanduser(self.name)


@dataclass
class Listing:
    folder: Path
    prefix: str
    sources: list[Source] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by name
    clips: int = 0  # with those that are skipped
    index_bytes: int = 0

    def count(self, *texts: str) -> None:
        """Days of encoding must not end in an index that ddtrain refuses."""
        self.clips += 1
        written = json.dumps(texts, ensure_ascii=False).encode(errors="backslashreplace")
        self.index_bytes += INDEX_BYTES_PER_CLIP + len(written)
        if self.clips > MAX_CLIPS:
            raise Refusal(f"{self.folder} is over the limit of {MAX_CLIPS} clips")
        if self.index_bytes > MAX_TEXT_BYTES:
            raise Refusal(
                f"{self.folder}: names and captions are over the limit of "
                f"{MAX_TEXT_BYTES >> 20} MiB as an index"
            )

    def skip(self, name: str, why: str) -> None:
        self.count(name, why)
        self.skipped[name] = why

    def add(self, name: str, caption: str) -> None:
        caption = f"{self.prefix} {caption.strip()}".strip()
        if "\0" in name:
            self.skip(name, "no file can have this name")
        elif len(caption) > MAX_CAPTION_LENGTH:
            self.skip(name, f"its caption is over the limit of {MAX_CAPTION_LENGTH} characters")
        elif caption:
            self.count(name, caption)
            self.sources.append(Source(name, self.folder, caption))
        else:
            self.skip(name, "its caption is empty")


@dataclass(frozen=True)
class Field:
    """One column of a list, under the name that the user gave or else a usual one."""

    flag: str
    names: tuple[str, ...]

    def among(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key.strip().lower() in self.names]

    def take(self, row: Mapping[str, object], where: str) -> str:
        keys = self.among(row)
        if not keys:
            raise Refusal(
                f"{where}: there is no '{self.names[0]}'; {self.flag} names another field"
            )
        if len(keys) > 1:
            raise Refusal(f"{where}: say with {self.flag} which of these to use: {', '.join(keys)}")
        value = row[keys[0]]
        if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
            return ""
        if value is not None and not isinstance(value, str):
            raise Refusal(f"{where}: '{keys[0]}' is not text")
        return value or ""


Rows = Iterator[tuple[str, Mapping[str, object]]]  # each with its place in the file


def read_text(path: Path) -> str:
    size, contents = path.stat().st_size, bytearray()
    with path.open("rb") as file:  # a pipe has no size
        while size <= MAX_TEXT_BYTES and (more := file.read(READ_BYTES)):
            contents += more
            size = max(size, len(contents))
    if size > MAX_TEXT_BYTES:
        raise Refusal(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        text = contents.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise Refusal(f"{path} is not UTF-8 text: save it as UTF-8")
    del contents
    return text.replace("\r\n", "\n").replace("\r", "\n")


def lines_of(text: str) -> Iterator[str]:
    """With their ends, and one at a time: a list could take many times the text's memory."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def read_lines(path: Path) -> list[str]:
    filled = filter(None, map(str.strip, lines_of(read_text(path))))
    lines = list(itertools.islice(filled, MAX_CLIPS + 1))
    if len(lines) > MAX_CLIPS:
        raise Refusal(f"{path} is over the limit of {MAX_CLIPS} clips")
    return lines


def json_rows(path: Path) -> Rows:
    text = read_text(path)
    is_array = text.lstrip().startswith("[")
    for number, piece in enumerate([text] if is_array else lines_of(text), 1):
        try:
            value = json.loads(piece.rstrip("\n")) if piece.strip() else []
        except json.JSONDecodeError as problem:
            line = number + problem.lineno - 1
            raise Refusal(f"{path}:{line}: not valid JSON: {problem.msg}") from None
        except (RecursionError, ValueError):
            raise Refusal(f"{path}:{number}: too deep a nesting, or too long a number") from None
        for at, row in enumerate(value if isinstance(value, list) else [value], 1):
            where = f"{path}: item {at}" if is_array else f"{path}:{number}"
            if not isinstance(row, dict):
                raise Refusal(f"{where}: not a JSON object")
            yield where, row


def csv_rows(path: Path, video: Field, caption: Field) -> Rows:
    """The header is the first line that names both columns, whatever separates them."""
    lines = lines_of(read_text(path))
    for number, line in enumerate(itertools.islice(lines, MAX_LINES_BEFORE_HEADER), 1):
        for delimiter in ",;\t|":
            start = line[: csv.field_size_limit()]
            header = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
            if video.among(header) and caption.among(header):
                yield from csv_body(path, lines, number, header, delimiter)
                return
    raise Refusal(
        f"{path} has no header such as 'video,caption': add one, or name its columns with "
        f"{video.flag} and {caption.flag}"
    )


def csv_body(
    path: Path, lines: Iterator[str], start: int, header: list[str], delimiter: str
) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    names = [name for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise Refusal(f"{path}:{start}: two columns have the same name")
    width = header.index(names[-1]) + 1
    try:
        for cells in reader:
            where = f"{path}:{start + reader.line_num}"
            if "".join(cells[width:]).strip():
                raise Refusal(f"{where}: too many cells; quote a caption that holds '{delimiter}'")
            if "".join(cells).strip() and cells != header:
                yield where, dict(zip(header, cells + [""] * width, strict=False))
    except csv.Error as problem:
        raise Refusal(f"{path}:{start + reader.line_num}: check the quotes: {problem}") from None


def add_rows(listing: Listing, rows: Rows, video: Field, caption: Field) -> None:
    for where, row in rows:
        name = video.take(row, where).strip()
        if not name:
            raise Refusal(f"{where}: no video is named")
        listing.add(name, caption.take(row, where))


def add_paired_lines(listing: Listing, videos: Path) -> None:
    prompts = next(filter(Path.exists, map(videos.with_name, CAPTION_LISTS)), None)
    if not prompts:
        raise Refusal(f"there is no {CAPTION_LISTS[0]} beside {videos}")
    names, captions = read_lines(videos), read_lines(prompts)
    if len(names) != len(captions):
        raise Refusal(f"{videos} has {len(names)} lines, but {prompts} has {len(captions)}")
    for name, caption in zip(names, captions, strict=True):
        listing.add(name, caption)


def visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows no link that leads back to a folder on the way here, or above one."""
    way = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not any(passed.is_relative_to(path.resolve()) for passed in way):
            yield from visible_files(path, way)


def add_folder(listing: Listing) -> None:
    """A picture counts if it has a caption of its own, and is not a video's thumbnail."""
    files = list(visible_files(listing.folder))
    captions = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    videos = {path.with_suffix("") for path in files if path.suffix.lower() in VIDEO_SUFFIXES}
    for path in files:
        name, suffix = str(path.relative_to(listing.folder)), path.suffix.lower()
        caption = captions.get(path.with_suffix("")) or captions.get(path)
        is_still = suffix in IMAGE_SUFFIXES and caption and path.with_suffix("") not in videos
        if suffix not in VIDEO_SUFFIXES and not is_still:
            continue
        if caption:
            listing.add(name, read_text(caption))
        else:
            listing.skip(name, f"there is no caption file {path.stem}.txt beside it")


def read_listing(
    data: Path, video_field: str | None, caption_field: str | None, prefix: str
) -> Listing:
    video = Field("--video-field", (video_field.lower(),) if video_field else VIDEO_FIELDS)
    caption = Field(
        "--caption-field", (caption_field.lower(),) if caption_field else CAPTION_FIELDS
    )
    if not data.exists():
        raise Refusal(f"there is no {data}")
    lists = [data / name for name in LISTS if (data / name).exists()] if data.is_dir() else [data]
    if len(lists) > 1:
        raise Refusal(f"{data} has both {lists[0].name} and {lists[1].name}: give one as --data")
    listing = Listing(lists[0].parent if lists else data, prefix)
    if not lists:
        add_folder(listing)
    elif lists[0].name == "videos.txt":
        add_paired_lines(listing, lists[0])
    elif lists[0].suffix.lower() in (".jsonl", ".ndjson", ".json"):
        add_rows(listing, json_rows(lists[0]), video, caption)
    elif lists[0].suffix.lower() in (".csv", ".tsv"):
        add_rows(listing, csv_rows(lists[0], video, caption), video, caption)
    else:
        raise Refusal(f"{data} is not a folder, a .csv, .tsv, .jsonl or .json list, or videos.txt")
    if not listing.sources:
        hint = "".join(f"; {name}: {why}" for name, why in list(listing.skipped.items())[:1])
        raise Refusal(f"{data} has no video with a caption{hint}")
    return listing
