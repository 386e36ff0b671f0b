"""One dataset, however it is laid out, is one run."""

import csv
import errno
import io
import json
import os
import shutil
import tarfile
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from finetune import UserError
from finetune.data.sources import folders
from tests.data.kit import captions, fill, look, reasons
from tests.support.media import write_clip, write_still

CAPTIONS = {"a.mp4": 'a café, "at night"', "steam train.v2.webm": "None", "привет й.MP4": "007", "d.png": "NA"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for seed, name in enumerate(CAPTIONS):
        (write_still if name.endswith(".png") else write_clip)(folder / name, seed=seed)
    return folder


@pytest.fixture
def folder(tmp_path, originals):
    shutil.copytree(originals, tmp_path / "clips/videos")
    return tmp_path / "clips"


@pytest.fixture(scope="module")
def expected(tmp_path_factory, originals):
    rows = [{"video": originals / name, "caption": caption} for name, caption in CAPTIONS.items()]
    found = look(tmp_path_factory.mktemp("expected"), dataset=rows)
    assert captions(found) == {name: (caption,) for name, caption in CAPTIONS.items()}
    return found.fingerprint


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def rows(media="file_name", caption="caption", prefix="videos/"):
    return [{media: prefix + name, caption: text} for name, text in CAPTIONS.items()]


def table(records, **format):
    text = io.StringIO()
    csv.writer(text, **format).writerows([records[0], *(record.values() for record in records)])
    return text.getvalue()


def embedded(folder):
    """Rows that hold the bytes, and no files left."""
    records = [
        {"video": {"bytes": (folder / "videos" / n).read_bytes(), "path": n}, "text": c} for n, c in CAPTIONS.items()
    ]
    shutil.rmtree(folder / "videos")
    return records


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as shard:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            shard.addfile(info, io.BytesIO(data))
    return path


def sidecars(where, suffix=".txt"):
    return lambda folder: [write((folder / where / name).with_suffix(suffix), text) for name, text in CAPTIONS.items()]


def lists(media, prompts):
    def lay_out(folder):
        write(folder / media, "".join(f"videos/{name}\n" for name in CAPTIONS))
        write(folder / prompts, "\n".join(CAPTIONS.values()))

    return lay_out


def shards(name, mode):
    def lay_out(folder):
        for index, row in enumerate(embedded(folder)):
            members = {f"{index}{Path(row['video']['path']).suffix}": row["video"]["bytes"]}
            write_tar(folder / f"{index}{name}", members | {f"{index}.txt": row["text"].encode()}, mode)

    return lay_out


def parquet(path, records):
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def as_dataset(records):
    import datasets

    return datasets.Dataset.from_list(records).cast_column("video", datasets.Video())


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


FORMATS = {
    "sidecars": sidecars("videos"),
    "caption-suffix": sidecars("videos", ".caption"),
    "metas": sidecars("metas"),
    "captions-folder": sidecars("captions"),
    "lists": lists("videos.txt", "prompts.txt"),
    "other-lists": lists("video.txt", "Caption.txt"),
    "csv": lambda f: write(f / "metadata.csv", table(rows())),
    "nested-csv": lambda f: write(f / "videos/metadata.csv", table(rows(prefix=""))),
    "unusual-name": lambda f: write(f / "train.csv", table(rows("video", "prompt"))),
    "tsv": lambda f: write(f / "metadata.tsv", table(rows("path", "text"), delimiter="\t")),
    "unquoted-tsv": lambda f: write(f / "metadata.tsv", "video\ttext\n" + "\n".join(map("\t".join, CAPTIONS.items()))),
    "jsonl": lambda f: write(f / "metadata.jsonl", lines(rows("video_path"))),
    "array-in-jsonl": lambda f: write(f / "metadata.jsonl", json.dumps(rows("image"), indent=1)),
    "lines-in-json": lambda f: write(f / "dataset.json", lines(rows("media_path"))),
    "wrapped": lambda f: write(f / "dataset.json", json.dumps({"data": rows("image_path")})),
    "videos2caption": lambda f: write(
        f / "videos2caption.json", json.dumps([{"path": name, "cap": [text]} for name, text in CAPTIONS.items()])
    ),
    "backslashes": lambda f: write(f / "metadata.csv", table(rows(prefix=".\\Videos\\"))),
    "decomposed": lambda f: write(f / "metadata.csv", table(rows()).replace("й", unicodedata.normalize("NFD", "й"))),
    "map": lambda f: write(f / "captions.json", json.dumps(CAPTIONS)),
    "map-of-stems": lambda f: write(f / "captions.json", json.dumps({Path(n).stem: [c] for n, c in CAPTIONS.items()})),
    "parquet": lambda f: parquet(f / "metadata.parquet", rows()),
    "parquet-bytes": lambda f: parquet(f / "data/train-00000-of-00001.parquet", embedded(f)),
    "tar": shards(".tar", "w"),
    "tar-gz": shards(".tar.gz", "w:gz"),
    "saved": lambda f: as_dataset(embedded(f)).save_to_disk(f),
}


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_plan_and_is_left_unchanged(tmp_path, folder, expected, form):
    FORMATS[form](folder)
    before = contents(folder)
    for found in (look(tmp_path), look(tmp_path)):
        assert (found.skipped, found.notices, found.fingerprint) == ([], [], expected)
    assert len(fill(found).survey.samples) == 4
    assert contents(folder) == before


def test_a_manifest_or_a_list_may_be_named_itself(tmp_path, folder, expected, monkeypatch):
    lists("videos.txt", "prompts.txt")(folder)
    write(folder / "notes/mine.dat", table(rows()))
    monkeypatch.chdir(tmp_path)
    for source in ("clips/videos.txt", "clips\\prompts.txt", "clips/notes/mine.dat"):
        assert look(tmp_path, [source]).fingerprint == expected
    assert look(tmp_path, ["clips/videos.txt"]).samples[0].path == os.path.join("clips", "videos", "a.mp4")


def test_dataset_objects(tmp_path, folder, expected):
    import datasets

    paths = as_dataset([{"video": str(folder / "videos" / name), "text": text} for name, text in CAPTIONS.items()])
    assert look(tmp_path, dataset=paths).fingerprint == expected
    records = embedded(folder)
    dataset = as_dataset([*records, records[0]]).select([3, 2, 1, 0])
    for form in (dataset, datasets.DatasetDict(test=dataset.select([0]), train=dataset), records):
        assert look(tmp_path, dataset=form).fingerprint == expected
    assert (
        look(tmp_path, dataset=[{"image": Image.new("RGB", (40, 32)), "text": "x"}]).samples[0].media.probe.width == 40
    )
    with pytest.raises(UserError, match=r"no split `train`.*a, b"):
        look(tmp_path, dataset=datasets.DatasetDict(a=dataset, b=dataset))


def test_a_hub_repository_of_files_is_read_from_the_download_cache(tmp_path, folder, expected, monkeypatch):
    sidecars("videos")(folder)
    repository = tmp_path / "hub/datasets--someone--clips"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    write(repository / "refs/main", "a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    found = look(tmp_path, ["someone/clips"])
    assert found.fingerprint == expected
    assert found.samples[0].path == os.path.join("someone", "clips", "videos", "a.mp4")
    with pytest.raises(UserError, match="someone/other does not exist here, and could not be fetched"):
        look(tmp_path, ["someone/other"])


def test_a_disk_that_fills_while_a_dataset_downloads_is_named(tmp_path, monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["a.mp4"])
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match=r"^`data\.sources`: the disk of .* filled up"):
        look(tmp_path, ["someone/clips"])


def test_a_hub_repository_of_parquet_goes_through_datasets(tmp_path, folder, expected, monkeypatch):
    dataset, asked = as_dataset(embedded(folder)), []
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *a, **k: ["README.md", "data/train-0.parquet"])
    monkeypatch.setattr("datasets.load_dataset", lambda *a, **k: asked.append((*a, k["split"])) or dataset)
    assert look(tmp_path, [{"path": "someone/clips", "subset": "hd", "split": "good"}]).fingerprint == expected
    assert asked == [("someone/clips", "hd", "good")]


def test_only_the_training_split_of_shards_is_used(tmp_path, folder):
    records = embedded(folder)
    parquet(folder / "data/train-0.parquet", records[:3])
    parquet(folder / "data/test-0.parquet", records[3:])
    assert len(look(tmp_path).samples) == 3 and "test-0.parquet" in look(tmp_path).notices[0]
    assert len(look(tmp_path, [{"path": folder, "split": "test"}]).samples) == 1


def test_unchanged_shards_are_not_listed_again_unless_their_copies_are_gone(tmp_path, folder, expected, monkeypatch):
    FORMATS["tar-gz"](folder)
    look(tmp_path)
    read = []
    monkeypatch.setattr(folders, "read_shard", lambda *a, real=folders.read_shard: read.append(a) or real(*a))
    found = look(tmp_path)
    assert not read
    Path(found.samples[0].media.location.file).write_bytes(b"rot")
    assert look(tmp_path).fingerprint == expected and len(read) == 1


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank-end": lambda text: text + "\n\n",
    "no-break-spaces": lambda text: text.replace("at night", "at\xa0night"),
}


@pytest.mark.parametrize("form", ["sidecars", "lists", "csv", "jsonl", "map"])
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_text_as_editors_save_it(tmp_path, folder, expected, form, saved_as):
    FORMATS[form](folder)
    for path in folder.rglob("*"):
        if path.suffix in (".txt", ".csv", ".jsonl", ".json"):
            write(path, SAVED_AS[saved_as](path.read_text(encoding="utf-8")))
    assert look(tmp_path).fingerprint == expected


CLEAN = table(rows(), lineterminator="\n")
SHEETS = {
    "semicolons": table(rows(), delimiter=";"),
    "sep-line": "sep=;\n" + table(rows(), delimiter=";"),
    "quoted": table(rows(), quoting=csv.QUOTE_ALL),
    "header-case": table(rows(" File Name ", "CAPTION")),
    "title": "Video,\nMy clips; exported today\n,\n\n" + CLEAN,
    "blank-rows": CLEAN.replace("\n", "\n\n,\n"),
    "empty-columns": CLEAN.replace("\n", ",,\n"),
    "index-column": table([{"": index} | row for index, row in enumerate(rows())]),
    "padding": table(rows(), quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "text-formula": CLEAN.replace(",007", ',"=""007"""'),
    "joined": CLEAN.replace("videos/d.png", "file_name,caption\nvideos/d.png"),
}


@pytest.mark.parametrize("sheet", SHEETS)
def test_tables_as_spreadsheets_save_them(tmp_path, folder, expected, sheet):
    write(folder / "metadata.csv", SHEETS[sheet])
    found = look(tmp_path)
    assert (found.skipped, found.fingerprint) == ([], expected)


def test_other_encodings_get_a_notice_or_name_the_key(tmp_path):
    folder = write_clip(tmp_path / "clips/west.mp4").parent
    write(folder / "west.txt", "un café “noir”".encode("cp1252"))
    write(write_clip(folder / "east.mp4", seed=1).with_suffix(".txt"), "кошка спит".encode("cp1251"))
    found = look(tmp_path)
    assert captions(found) == {"west.mp4": ("un café “noir”",)}
    assert "cp1252" in found.notices[0] and "west.txt" in found.notices[0]
    assert "east.txt" in reasons(found)["east.mp4"] and "`data.encoding`" in reasons(found)["east.mp4"]
    assert captions(look(tmp_path, encoding="cp1251"))["east.mp4"] == ("кошка спит",)


@pytest.mark.parametrize("form", ["sidecar", "manifest", "shard"])
@pytest.mark.parametrize("set_in", ["data", "source"])
def test_unicode_wins_over_the_encoding_with_a_notice_at_every_start(tmp_path, originals, monkeypatch, form, set_in):
    clip = (originals / "a.mp4").read_bytes()
    texts = {"ascii": b"a cat", "east": "кошка".encode("cp1251"), "unicode": "кошка".encode()}
    if form == "manifest":
        files = {"a.mp4": clip, "unicode.csv": b"video,text\na.mp4," + texts["unicode"]}
    else:
        files = {f"{stem}.mp4": clip for stem in texts} | {f"{stem}.txt": text for stem, text in texts.items()}
    if form == "shard":
        write_tar(tmp_path / "clips/0.tar", files)
    else:
        for name, data in files.items():
            write(tmp_path / "clips" / name, data)
    keys = {"data": {}, "source": {}} | {set_in: {"encoding": "cp1251"}}
    for _ in ("cold", "warm"):
        found = look(tmp_path, [{"path": tmp_path / "clips", **keys["source"]}], **keys["data"])
        (notice,) = found.warnings
        assert notice.startswith("1 file: valid Unicode") and "cp1251" in notice and "unicode." in notice
        assert not found.skipped and set(captions(found).values()) - {("a cat",)} == {("кошка",)}
        monkeypatch.setattr(folders, "read_shard", lambda *_: pytest.fail("the shard was read again"))


BROKEN = {
    "short-list": ({"videos.txt": "a\nb\nc\n", "prompts.txt": "x\ny\n"}, r"videos\.txt, line 3.*3 lines.*has 2"),
    "long-list": ({"videos.txt": "a\nb\n", "prompts.txt": "x\n\ny\n"}, r"prompts\.txt, line 3.*Line 2 .* is blank"),
    "json": ({"metadata.jsonl": '{"video": "a"}\n{"video": b}\n'}, r"metadata\.jsonl, line 2"),
    "array": ({"dataset.json": '[\n{"video": "a"},\n]'}, r"dataset\.json, line [23]"),
    "repeated-key": ({"captions.json": '{"a.mp4": "x", "a.mp4": "y"}'}, "the key a.mp4 has two values"),
    "nesting": ({"dataset.json": "[" * 200_000}, "more than 32 levels"),
    "nesting-33": ({"dataset.json": "[" * 33 + "]" * 33}, "more than 32 levels"),
    "long-line": ({"metadata.csv": lambda: "video,text\na.mp4," + "x" * 2**24}, r"line 2, is over the limit"),
    "long-json-line": ({"metadata.jsonl": lambda: lines([{}, {"text": "x" * 2**24}])}, r"line 2, is over the limit"),
    "open-quote": ({"metadata.csv": 'video,text\na.mp4,"x\nb.mp4,y\n'}, r"metadata\.csv, line 2"),
    "stray-quotes": ({"metadata.csv": 'video,text\na.mp4,"x\nb.mp4,a 5"\n'}, "line 2: a quote is left open"),
    "no-header": ({"metadata.csv": "videos/a.mp4,a cat\n"}, r"no column of files.*columns: \{media: NAME\}"),
    "no-captions": ({"metadata.csv": "video,about\nvideos/a.mp4,x\n"}, "no caption column.*video, about"),
    "two-columns": ({"metadata.csv": "video,text,Text\na.mp4,x,y\n"}, "two columns are called"),
    "rivals": ({"metadata.csv": CLEAN, "dataset.json": lines(rows()[:1])}, "manifests that differ"),
    "encoding": (
        {"metadata.csv": "video,text\na.mp4,猫が寝ている".encode("shift_jis")},
        r"metadata\.csv.*`data\.encoding`",
    ),
    "parquet": ({"metadata.parquet": "PAR1"}, "cannot be read as parquet"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_manifest_is_refused_with_its_place(tmp_path, folder, case):
    files, message = BROKEN[case]
    for name, text in files.items():
        write(folder / name, text() if callable(text) else text)
    with pytest.raises(UserError, match=message):
        look(tmp_path)


def test_a_bad_row_costs_only_itself(tmp_path, folder):
    write(tmp_path / "videos/missing.mp4", (folder / "videos/a.mp4").read_bytes())
    bad = [
        ({"file_name": "videos/missing.mp4", "caption": "x"}, "does not exist"),
        ({"file_name": "https://clips.invalid/a.mp4", "caption": "x"}, "is a URL"),
        ({"file_name": "concat:videos/a.mp4|videos/a.mp4", "caption": "x"}, "does not exist"),
        ({"file_name": "videos", "caption": "x"}, "not a file"),
        ({"file_name": ["a"], "caption": "x"}, "where a path"),
        ({"caption": "x"}, "names no file"),
        ({"file_name": "videos/a.mp4", "caption": None}, "no caption"),
        ({"file_name": "videos/a.mp4", "caption": {"en": "x"}}, "neither text"),
        ({"file_name": "videos/a.mp4", "caption": "x" * 100_001}, "limit of 100,000"),
        ({"file_name": "videos/a.mp4", "caption": "\ud83d"}, "half of a Unicode"),
        ("text", "not a row"),
    ]
    for row, reason in bad:
        write(folder / "metadata.jsonl", lines([*rows()[:2], row, *rows()[2:]]))
        found = look(tmp_path)
        assert captions(found) == {name: (caption,) for name, caption in CAPTIONS.items()}
        assert len(found.skipped) == 1 and reason in found.skipped[0].reason, row


def test_an_unquoted_comma_does_not_cut_a_caption_silently(tmp_path, folder):
    write(folder / "metadata.csv", "video,text\nvideos/a.mp4,a cat, asleep\nvideos/d.png,\"['one', 'two']\"\n")
    found = look(tmp_path)
    assert "line 2" in reasons(found)["a.mp4"] and captions(found) == {"d.png": ("one", "two")}
    assert found.notices[0].startswith("2 files: not listed in metadata.csv")


def test_a_blank_caption_or_a_bad_clip_moves_no_other_caption(tmp_path, folder):
    write(folder / "videos.txt", "\n".join(f"videos/{name}" for name in CAPTIONS))
    write(folder / "prompts.txt", "first\n\nthird\nfourth\u2028more")
    write(folder / "videos/a.mp4", "broken")
    assert captions(look(tmp_path)) == {"привет й.MP4": ("third",), "d.png": ("fourth\u2028more",)}


def test_a_file_without_a_caption_takes_the_default_or_is_skipped(tmp_path, folder):
    write(folder / "captions.json", '{"a.mp4": ["one", "two"]}')
    assert "`data.default_caption`" in reasons(look(tmp_path))["d.png"]
    found = captions(look(tmp_path, [{"path": folder, "caption_prefix": "ohwx,"}], default_caption="a thing"))
    assert found["a.mp4"] == ("ohwx, one", "ohwx, two") and found["d.png"] == ("ohwx, a thing",)


def test_leftovers_and_lookalikes_are_passed_over(tmp_path):
    folder = write_clip(tmp_path / "video.mp4", caption="mine").parent
    write_clip(folder / "prompt.mp4", caption="also mine")
    write(folder / "metadata.json", '{"tool": "some captioner"}')
    for name in (".a", "._video", ".git/a", "__MACOSX/a", "cache/a", "sub/_latent_cache/a", "run/samples/a"):
        write_clip(folder / f"{name}.mp4", caption="not mine")
    write(folder / "Thumbs.db", "x")
    if os.name == "posix":
        (folder / "sub/loop").symlink_to(folder)
    found = look(tmp_path, [folder])
    assert captions(found) == {"video.mp4": ("mine",), "prompt.mp4": ("also mine",)} and not found.skipped
    assert "metadata.json" in found.notices[0]


def test_a_tools_settings_are_not_taken_for_a_manifest(tmp_path, folder):
    write(folder / "settings.json", '{"path": "models/captioner", "prompt": "Describe the video."}')
    assert len(look(tmp_path, default_caption="x").samples) == 4
    with pytest.raises(UserError, match=r"(?s)None of the files.*no caption"):
        look(tmp_path)


def test_a_split_picks_a_subfolder_and_is_never_ignored(tmp_path):
    for seed, name in enumerate(["train/a.mp4", "test/b.mp4"]):
        write_clip(tmp_path / "clips" / name, seed=seed, caption="x")
    assert len(look(tmp_path).samples) == 2 and "`split: train`" in look(tmp_path).notices[0]
    assert list(captions(look(tmp_path, [{"path": tmp_path / "clips", "split": "train"}]))) == ["a.mp4"]
    with pytest.raises(UserError, match="has no split `trian`"):
        look(tmp_path, [{"path": tmp_path / "clips", "split": "trian"}])


def test_tar_members_are_never_written_out_and_a_cut_shard_keeps_its_start(tmp_path, originals):
    clip = (originals / "a.mp4").read_bytes()
    members = {
        "../../out.mp4": clip,
        "../../out.txt": b"up",
        f"{tmp_path}/abs.mp4": clip,
        f"{tmp_path}/abs.txt": b"abs",
    }
    write_tar(tmp_path / "clips/deep/0.tgz", members, "w:gz")
    with tarfile.open(write_tar(tmp_path / "clips/1.tar", {"link.txt": b"x"}), "a") as shard:
        link = tarfile.TarInfo("link.mp4")
        link.type, link.linkname = tarfile.SYMTYPE, str(originals / "a.mp4")
        shard.addfile(link)
    cut = write_tar(tmp_path / "clips/2.tar", {"0.json": b'{"caption": "whole"}', "0.mp4": clip, "1.mp4": clip * 9})
    cut.write_bytes(cut.read_bytes()[: 4 * len(clip)])
    found = fill(look(tmp_path)).survey
    assert sorted(sample.captions[0] for sample in found.samples) == ["abs", "up", "whole"]
    assert "link" in reasons(found)["link.mp4"] and "damaged" in reasons(found)["2.tar"]
    assert not list(tmp_path.rglob("*.mp4")) and not (tmp_path.parent / "out.mp4").exists()
