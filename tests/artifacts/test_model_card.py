import json
import shutil

import pytest
from huggingface_hub import ModelCard

from finetune.artifacts.export import write_export
from tests.support.exports import assert_same, loaded_deltas, random_lora, run_snippet, setup, true_deltas
from tests.support.hub import stand_in_hub


def card_of(model, run, overrides=(), step=20):
    recipe, family = setup(model, run, overrides)
    return ModelCard.load(write_export(run / "export", recipe, family, random_lora(family), step=step) / "README.md")


@pytest.mark.slow
def test_the_snippet_generates_a_video_with_the_lora(tiny_model, tmp_path):
    sources = [{"path": "clips", "caption_prefix": 'zq "猫", '}]
    bucket = {"frames": 5, "height": 16, "width": 32}
    recipe, family = setup(tiny_model(), tmp_path, {"data.sources": sources, "data.buckets": [bucket]})
    trained = random_lora(family)
    variables = run_snippet(write_export(tmp_path / "export", recipe, family, trained, step=1))
    assert variables["frames"].shape == (5, 16, 32, 3)
    if variables["device"] == "cpu":
        assert_same(loaded_deltas(variables["pipe"].transformer), true_deltas(trained["transformer"]))


def test_the_snippet_warns_where_training_stored_the_model_in_less(tiny_model, tmp_path):
    for index, memory in enumerate(({}, {"quantize": "fp8"}, {"stream_blocks": True})):
        card = card_of(tiny_model(), tmp_path / str(index), {"memory": memory})
        assert ("pipe.enable_group_offload" in card.text) == bool(memory)


def test_trigger_words_and_the_last_samples_up_to_the_step(tiny_model, tmp_path):
    for step in (0, 10, 30):
        (tmp_path / f"samples/step-{step:06d}").mkdir(parents=True)
        (tmp_path / f"samples/step-{step:06d}/prompt-00.mp4").write_text(str(step))
    sample = {"prompt": "a <b>boat</b>\n---\n`x`", "file": "samples/step-000010/prompt-00.mp4"}
    (tmp_path / "validation.jsonl").write_text(json.dumps({"step": 10, "samples": [sample]}) + "\n")
    sources = [{"path": "private", "caption_prefix": prefix} for prefix in ("zq style, ", "", "ohwx", "ohwx ")]
    card = card_of(tiny_model(), tmp_path, {"data.sources": sources})
    assert "began with `zq style`, `ohwx`." in card.text
    assert "at step 10" in card.text and "`` a <b>boat</b> --- `x` ``" in card.text
    assert card.data["widget"] == [{"text": sample["prompt"], "output": {"url": "samples/prompt-00.mp4"}}]
    assert (tmp_path / "export/samples/prompt-00.mp4").read_text() == "10"
    assert "private" not in card.content
    assert "Samples" not in card_of(tiny_model(), tmp_path, step=5).text


@pytest.mark.parametrize(
    ("base_card", "licence"),
    [
        ("---\nlicense: apache-2.0\n---\n", "apache-2.0"),
        ("Released under the MIT licence.", None),
        ("---\n[broken\n---\n", None),
        (None, None),
    ],
)
def test_the_licence_is_read_and_never_guessed(tiny_model, tmp_path, base_card, licence):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    if base_card:
        (model / "README.md").write_text(base_card)
    card = card_of(model, tmp_path)
    assert (card.data.license, card.data.base_model) == (licence, None)
    assert (licence or "No licence could be read") in card.text


def test_a_base_model_on_the_hub(tiny_model, tmp_path, monkeypatch):
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("lab/video", tiny_model())
        base = hub.repositories["lab/video"]
        base.files["README.md"] = b"---\nlicense: other\nlicense_name: lab-community\nlicense_link: LICENSE\n---\n"
        card = card_of("lab/video", tmp_path)
    assert (card.data.base_model, card.data.license, card.data.license_name) == ("lab/video", "other", "lab-community")
    assert card.data.license_link.endswith(f"/lab/video/blob/{base.commit}/LICENSE")
    assert 'from_pretrained("lab/video"' in card.text
    assert not [file for file in hub.downloads if file.endswith(".safetensors")]
