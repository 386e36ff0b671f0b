"""Edits that are joined from real clips."""

import json
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from finetune.cli import main
from tests.data.kit import look, pixels_of
from tests.support.footage import blend, boxed, read_rows
from tests.support.media import write_frames

pytestmark = pytest.mark.full

HEIGHT, WIDTH = 180, 320
BROOK_CUT = 6  # the one cut among the clips: at this frame, the brook gives way to a bird
# The frame rate, the thickness of the bars above and beside, and how the fourth shot leads to the fifth.
EDITS = [
    (24, 0, 0, "fade"),
    (30, 22, 0, "fade"),
    (25, 0, 40, "dissolve"),
    (24, 14, 24, "fade"),
    (30, 0, 110, "dissolve"),
]


def take(path, frames, fps, height, width):
    """From the clip's start, at its own speed, and then backwards if it is too short."""
    first = BROOK_CUT if path.stem == "bunny_brook" else 0
    with av.open(str(path)) as container:
        decoded = [
            (frame.time, frame.to_image(width=WIDTH, height=WIDTH * frame.height // frame.width))
            for frame in islice(container.decode(video=0), first, 150)
        ]
    times = np.array([time - decoded[0][0] for time, _ in decoded])
    wanted = np.abs((np.arange(frames) / fps + times[-1]) % (2 * times[-1]) - times[-1])
    pictures = (decoded[index][1] for index in np.searchsorted(times, wanted + 1e-3, "right") - 1)
    return np.stack([ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC) for picture in pictures])


def join(clips, path, seed, fps, rows, columns, transition):
    """Write an edit of eight shots. Returns its hard cuts, and the span of its transition, as frame numbers."""
    rng, half = np.random.default_rng(seed), fps // 2
    chosen = rng.choice(clips, 8, replace=False)
    shots = [
        take(clip, rng.integers(5 * fps // 4, 2 * fps), fps, HEIGHT - 2 * rows, WIDTH - 2 * columns) for clip in chosen
    ]
    leaving, coming = shots[3][-half:], shots[4][:half]
    between = (
        [blend(leaving, 0), leaving[:2] * 0, blend(0, coming)] if transition == "fade" else [blend(leaving, coming)]
    )
    parts = [*shots[:3], shots[3][:-half], np.concatenate(between), shots[4][half:], *shots[5:]]
    write_frames(path, boxed(np.concatenate(parts), rows, columns), fps=fps, options={"crf": "23"})
    ends = np.cumsum([len(part) for part in parts]).tolist()
    return ends[:3] + ends[5:-1], (ends[3], ends[4])


def test_cuts_fades_and_bars_are_found_and_no_window_keeps_one(real_media, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    clips = sorted(path for path in (real_media / "natural").iterdir() if path.suffix != ".txt")
    truths = [join(clips, f"raw/{seed}.mp4", seed, *edit) for seed, edit in enumerate(EDITS)]
    assert main(["prepare", "raw", "--output", "out", "--no-captions"]) == 0

    errors, transitions = [], []
    for seed, ((fps, rows, columns, _), (cuts, (begins, ends))) in enumerate(zip(EDITS, truths, strict=True)):
        shots = [row for row in read_rows("out") if row["file_name"].endswith(f"{seed}.mp4")]
        starts, stops = (np.array([round(float(row[edge]) * fps) for row in shots]) for edge in ("start", "end"))
        errors += [np.abs(starts - cut).min() for cut in cuts]
        transitions.append(np.clip(np.minimum(stops, ends) - np.maximum(starts, begins), 0, None).sum())
        assert len(shots) <= 8
        for row in shots:
            crop = np.array(row["crop"].split(":") if row["crop"] else [0, 0, WIDTH, HEIGHT], int)
            margins = np.array([*crop[:2], WIDTH - crop[0] - crop[2], HEIGHT - crop[1] - crop[3]])
            assert set(margins - [columns, rows, columns, rows]) <= {0, 1, 2}, row
    print(f"{len(errors)} cuts, off by {np.bincount(errors)} frames; frames of transitions kept: {transitions}")
    assert len(errors) == 30 and np.mean(np.array(errors) <= 1) >= 0.9
    assert max(transitions) <= 4

    data = {"resolution": 64, "frames": 9, "windows": "all", "default_caption": ""}
    recipe = {"output_dir": "run", "model": {"path": str(tiny_model())}, "data": data}
    Path("r.yaml").write_text(json.dumps(recipe))
    for source, files in (("raw", 5), ("out", 0)):
        capsys.readouterr()
        assert main(["plan", "--recipe", "r.yaml", "--json", "--no-memory", f"data.sources=[{source}]"]) == 0
        samples = json.loads(capsys.readouterr().out)["samples"]
        assert len({s["path"] for s in samples if any("inside a window" in note for note in s["notes"])}) == files
    found = look(tmp_path, ["out"], **data)
    for sample, pixels in zip(found.samples, pixels_of(found), strict=True):
        seed = int(Path(sample.path).stem)
        first, last = (round((sample.cut.start + frame / 16) * EDITS[seed][0]) for frame in (0, sample.cut.frames - 1))
        assert not any(first < cut < last for cut in truths[seed][0])
        edges = pixels[:, 0], pixels[:, -1], pixels[:, :, 0], pixels[:, :, -1]
        assert min(edge.mean() for edge in edges) > 16


def test_unedited_clips_are_neither_split_nor_cropped(real_media, tmp_path):
    assert main(["prepare", str(real_media / "natural"), "--output", str(tmp_path), "--no-captions"]) == 0
    rows = [(Path(row["file_name"]).stem, *list(row.values())[1:]) for row in read_rows(tmp_path)]
    assert [(start, skip) for name, start, *_, skip, _ in rows if name == "bunny_brook"] == [
        ("0.0000", "yes"),
        (f"{BROOK_CUT / 30:.4f}", ""),
    ]
    others = [(start, crop, skip, flags) for name, start, _, crop, _, skip, flags in rows if name != "bunny_brook"]
    assert others == [("0.0000", "", "", "")] * 9
