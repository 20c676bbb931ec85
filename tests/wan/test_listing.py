"""The ways to tell ddprepare of videos and captions."""

from pathlib import Path

import pytest

from ddprepare import Refusal
from ddprepare.listing import read_listing

EXPECTED = [("a.mp4", 'A cat, "Tom"; café'), ("more/b c.MOV", "A dog")]
ROWS = [
    r'{"video": "a.mp4", "caption": "A cat, \"Tom\"; café", "fps": 16}',
    '{"video": "more/b c.MOV", "caption": "A dog"}',
]
CSV = 'video,caption\na.mp4,"A cat, ""Tom""; café"\nmore/b c.MOV,A dog\n'


def listing_of(files, data="", video_field=None, caption_field=None, prefix=""):
    for name, contents in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return read_listing(Path("set", data), video_field, caption_field, prefix)


def pairs(listing):
    assert all(source.path == Path("set", source.name) for source in listing.sources)
    return [(source.name, source.caption) for source in listing.sources]


@pytest.mark.parametrize(
    ("data", "contents"),
    [
        ("list.csv", CSV),
        ("list.CSV", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("list.csv", "My clips\n\n" + CSV.replace("video,caption", "File_Name, Prompt ,,")),
        ("list.csv", 'n;text;path\n1;"A cat, ""Tom""; café";a.mp4\n2;A dog;more/b c.MOV'),
        ("list.tsv", 'video\tcaption\na.mp4\tA cat, "Tom"; café\nmore/b c.MOV\tA dog\n'),
        ("list.jsonl", "\ufeff" + "\r\n\r\n".join(ROWS)),
        ("list.json", "[\n" + ",\n".join(ROWS) + "\n]"),
    ],
)
def test_lists_as_people_save_them(data, contents):
    assert pairs(listing_of({data: contents}, data)) == EXPECTED


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": CSV},
        {"metadata.jsonl": "\n".join(ROWS)},
        {"videos.txt": "a.mp4\r\nmore/b c.MOV", "prompt.txt": 'A cat, "Tom"; café\nA dog\n\n'},
        {"videos.txt": "a.mp4\nmore/b c.MOV\n", "captions.txt": 'A cat, "Tom"; café\nA dog'},
        {
            **dict.fromkeys(["a.mp4", "a.jpg", "._a.mp4", "more/b c.MOV", "logo.png"], ""),
            "a.txt": '\ufeffA cat, "Tom"; café\r\n',
            "more/b c.MOV.TXT": "A dog",
        },
    ],
)
def test_folders(files):
    listing = listing_of(files)
    assert (pairs(listing), listing.skipped) == (EXPECTED, {})


def test_a_video_without_a_caption_is_named_and_a_picture_with_one_is_a_clip():
    files = {"a.mp4": "", "b.mp4": "", "b.txt": " \n", "c.png": "", "c.txt": "Still"}
    listing = listing_of(files)
    assert pairs(listing) == [("c.png", "Still")]
    assert list(listing.skipped) == ["a.mp4", "b.mp4"]
    Path("set/loop").symlink_to(".")
    assert pairs(listing_of({}, prefix="XYZ")) == [("b.mp4", "XYZ"), ("c.png", "XYZ Still")]


def test_folders_that_link_to_each_other_are_not_walked_in_circles():
    listing_of({"a/x.mp4": "", "a/x.txt": "X", "b/y.mp4": "", "b/y.txt": "Y"})
    Path("set/a/b").symlink_to("../b")
    Path("set/b/a").symlink_to("../a")
    names = [name for name, _ in pairs(listing_of({}))]
    assert names == ["a/b/y.mp4", "a/x.mp4", "b/a/x.mp4", "b/y.mp4"]


def test_columns_may_be_named():
    files = {"l.csv": "Clip,caption,long\na.mp4,Short,Long\n"}
    assert pairs(listing_of(files, "l.csv", "Clip", "long")) == [("a.mp4", "Long")]


@pytest.mark.parametrize(
    ("data", "contents", "message"),
    [
        ("l.csv", "video,caption\na.mp4,A cat, asleep\n", "l.csv:2: too many cells"),
        ("l.csv", 'video,caption\na.mp4,"A cat\nb.mp4,A dog\n', "check the quotes"),
        ("l.csv", "a.mp4,A cat\n", "has no header"),
        ("l.csv", "video,caption,prompt\na.mp4,A,B\n", "say with --caption-field"),
        ("l.csv", "video,caption,caption\na.mp4,A,B\n", "two columns have the same name"),
        ("l.csv", "video,caption\n,A cat\n", "l.csv:2: no video is named"),
        ("l.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("l.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("l.jsonl", ROWS[0] + "\n{oops}", "l.jsonl:2: not valid JSON"),
        ("l.jsonl", '{"video": "a.mp4"}', "l.jsonl:1: there is no 'caption'"),
        ("l.jsonl", '{"video": "a.mp4", "caption": ["A"]}', "'caption' is not text"),
        ("l.jsonl", '{"video": "a.mp4", "caption": null}', "a.mp4: its caption is empty"),
        ("l.jsonl", '{"video": "a.mp4", "caption": NaN}', "a.mp4: its caption is empty"),
        ("l.jsonl", '{"video": "a\\u0000", "caption": "A"}', "no file can have this name"),
        ("l.csv", "video,caption\na.mp4," + "A" * 100_001, "over the limit of 100000 characters"),
        ("l.csv", "A" * 200_000, "has no header"),
        ("l.json", "[" * 200_000, "too deep"),
        ("videos.txt", "a.mp4\nb.mp4\n", "has 2 lines, but set/prompt.txt has 1"),
        ("a.mp4", "", "is not a folder"),
    ],
    ids=lambda _: "",
)
def test_what_is_ambiguous_is_refused(data, contents, message):
    with pytest.raises(Refusal, match=message):
        listing_of({data: contents, "prompt.txt": "One"}, data)
