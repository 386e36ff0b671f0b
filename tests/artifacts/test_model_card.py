import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from finetune.artifacts.export import write_export
from finetune.artifacts.model_card.card import code, link, plain, table
from finetune.config.monitoring import PromptSettings
from finetune.sampling.specs import video_spec
from tests.support.exports import assert_same, loaded_deltas, random_lora, run_snippet, setup, true_deltas
from tests.support.hub import stand_in_hub
from tests.support.variants import CPU, Variant
from tests.support.videos import difference

MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


def small_lora(family):
    return random_lora(family, lambda name: "blocks.0." in name and name.endswith("to_q"))


def card_of(model, run, overrides=(), step=20):
    recipe, family = setup(model, run, overrides)
    return ModelCard.load(write_export(run / "export", recipe, family, small_lora(family), step=step) / "README.md")


@pytest.mark.slow
def test_the_snippet_generates_a_video_with_the_lora(tiny_model, tmp_path):
    sources = [{"path": "clips", "caption_prefix": 'zq "猫", '}]
    bucket = {"frames": 5, "height": 16, "width": 32}
    recipe, family = setup(tiny_model(), tmp_path, {"data.sources": sources, "data.buckets": [bucket]})
    trained = small_lora(family)
    variables = run_snippet(write_export(tmp_path / "export", recipe, family, trained, step=1))
    assert variables["frames"].shape == (5, 16, 32, 3)
    if variables["device"] == "cpu":
        assert_same(loaded_deltas(variables["pipe"].transformer), true_deltas(trained["transformer"]))


def write_summary(run, *buckets):
    keys = ("frames", "height", "width", "samples")
    (run / "summary.json").write_text(json.dumps({"buckets": [dict(zip(keys, one, strict=True)) for one in buckets]}))


def call_of_card(name, tiny_model, run, overrides=()):
    """The arguments that the card's code passes to the stock pipeline, and that pipeline."""
    variant = Variant(name, tiny_model(name))
    card_of(variant.folder, run, variant.overrides | dict(overrides))
    if variant.image is not None:
        variant.image.save(run / "export/first_frame.png")
    with variant.contract.sampling(), patch.object(variant.family.pipeline_class, "__call__", autospec=True) as call:
        pipe = run_snippet(run / "export")["pipe"]
    return call.call_args.kwargs, pipe


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("wan22-a14b-t2v", {}),
        ("skyreels-df", {"validation.shift": 2.5, "validation.negative_prompt": ""}),
        pytest.param("ltx-t2v", {"validation.shift": 9}, marks=pytest.mark.full),
        pytest.param("cosmos1-t2v", {}, marks=pytest.mark.full),
    ],
)
def test_the_snippet_generates_what_validation_does(name, keys, tiny_model, tmp_path):
    variant = Variant(name, tiny_model(name), keys)
    family, size = variant.family, (9, 32, 64)
    write_summary(tmp_path, (*size, 2), (1, 64, 64, 5))
    recipe, _ = setup(variant.folder, tmp_path, keys)
    unchanged = {name: {key: 0 * value for key, value in lora.items()} for name, lora in small_lora(family).items()}
    folder = write_export(tmp_path / "export", recipe, family, unchanged, step=1)
    text = (folder / "README.md").read_text(encoding="utf-8").replace("torch.cuda.is_available()", "False")
    quick = "= pipe(num_inference_steps=3, generator=torch.manual_seed(0), output_type='np',"
    (folder / "README.md").write_text(text.replace("= pipe(", quick), encoding="utf-8")
    spec = video_spec(PromptSettings(prompt="your prompt", steps=3), recipe.validation, size)
    with variant.contract.sampling(), torch.random.fork_rng(devices=[]):
        by_card = (255 * run_snippet(folder)["frames"]).round()
        pipeline = family.pipeline({one.name: variant.denoiser(one.name) for one in family.denoisers}, CPU, text=False)
    assert difference(by_card, family.generate(pipeline, spec.request(variant.text, family, recipe))) <= 1
    as_stored = replace(spec, shift=None, negative_prompt="")
    assert difference(by_card, family.generate(pipeline, as_stored.request(variant.text, family, recipe))) > 1


@pytest.mark.parametrize(("name", "shift"), [("wan21-t2v", 3), ("wan22-a14b-t2v", 12), ("wan22-a14b-i2v", 5)])
def test_the_snippet_has_the_makers_settings(name, shift, tiny_model, tmp_path):
    call, pipe = call_of_card(name, tiny_model, tmp_path)
    assert pipe.scheduler.config.flow_shift == shift and call["negative_prompt"].startswith("色调艳丽")


def test_the_snippet_asks_for_the_size_that_was_trained(tiny_model, tmp_path):
    def size(name, keys):
        call, _ = call_of_card(name, tiny_model, tmp_path, keys)
        return call["num_frames"], call["height"], call["width"], call.get("base_num_frames")

    assert size("wan22-ti2v", {"data.resolution": "1280x704", "data.frames": 33}) == (33, 704, 1280, None)
    write_summary(tmp_path, (9, 48, 32, 1), (105, 32, 48, 3))
    assert size("cogvideox15-i2v", {}) == (105, 32, 48, None)
    assert size("skyreels-df", {}) == (105, 32, 48, 105)
    assert "chunk" not in (tmp_path / "export/README.md").read_text(encoding="utf-8")
    assert size("skyreels-df", {"objective.chunks": {"frames": 5, "context": 10}}) == (17, 32, 48, 17)
    assert "5 latent frames at a time, given up to 10" in (tmp_path / "export/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("decay", "ema"), [(None, False), (0.9, False), (0.9, True)])
def test_videos_of_the_moving_average_say_so(tiny_model, tmp_path, decay, ema):
    (tmp_path / "samples/step-000010").mkdir(parents=True)
    (tmp_path / "samples/step-000010/prompt-00.mp4").touch()
    recipe, family = setup(tiny_model(), tmp_path, {"train.ema": decay})
    folder = write_export(tmp_path / "export", recipe, family, small_lora(family), step=10, ema=ema)
    card, other_weights = ModelCard.load(folder / "README.md"), bool(decay) and not ema
    assert ("at step 10, with the moving average" in card.text) == bool(decay)
    assert ("its videos will differ" in card.text) == other_weights == ("widget" not in card.data)


@given(st.lists(st.sampled_from([*"`*_[]()<>|#~&!\\ \n.-a猫", "``", "&amp;", "<b>", "---"]), min_size=1).map("".join))
def test_any_text_stays_text(text):
    shown = " ".join(text.split())
    page = [
        f"# {plain(text)}",
        f"{code(text)}",
        link(text, f"https://example.org/{text}"),
        table("T", {"a": code(text)}),
    ]
    lines = [token.children for token in MARKDOWN.parse("\n\nx ".join(page[:3]) + "\n\n" + page[3]) if token.children]
    found = ["".join(token.content for token in line).strip() for line in lines]
    assert found == [shown, f"x {shown}".strip(), f"x {shown}".strip(), "T", "a", shown]
    assert {token.type for line in lines for token in line} <= {"text", "code_inline", "link_open", "link_close"}


def test_users_text_is_never_markup_or_code(tiny_model, tmp_path):
    words = 'a ``b`` <i>c</i> *d* [e](f) "g" \\ ```\n# h\u2028'
    model = shutil.copytree(tiny_model(), tmp_path / "__model__")
    (model / "README.md").write_text("---\nlicense: '*x*](y) <i>'\nlicense_link: 'https://example.org/) <i>'\n---\n")
    keys = {"data.sources": [{"path": "clips", "caption_prefix": words}], "validation.negative_prompt": words}
    run = tmp_path / "__run__ &amp; [x](y)"
    html = MARKDOWN.render(card_of(model, run, keys).text)
    assert [html.count(tag) for tag in ("<i>", "<em>", "<strong>", "<h1>", "<a ", "<pre>")] == [0, 0, 0, 1, 1, 1]
    with patch("diffusers.WanPipeline.__call__") as call:
        run_snippet(run / "export")
    assert (call.call_args.kwargs["prompt"], call.call_args.kwargs["negative_prompt"]) == (
        f"{words} your prompt",
        words,
    )


def test_the_snippet_loads_a_base_that_has_only_a_variant_of_its_weights(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    for file in list(model.rglob("*.safetensors")):
        file.rename(file.with_suffix(".bf16.safetensors"))
    card_of(model, tmp_path)
    with patch("diffusers.WanPipeline.__call__"):
        assert run_snippet(tmp_path / "export")["pipe"].get_active_adapters()


def test_the_snippet_warns_where_training_stored_the_model_in_less(tiny_model, tmp_path):
    for index, memory in enumerate(({}, {"quantize": "fp8"}, {"stream_blocks": True})):
        card = card_of(tiny_model(), tmp_path / str(index), {"memory": memory})
        assert ("pipe.enable_group_offload" in card.text) == bool(memory)


def test_the_table_says_how_the_run_trained(tiny_model, tmp_path):
    card = card_of(tiny_model(), tmp_path, {"optimizer.name": "adamw8bit", "optimizer.lr": 2e-4})
    assert "| Step | 20 |\n| Rank | 4;" in card.text
    assert "| Optimizer | adamw8bit |\n| Learning rate | 0.0002, constant |" in card.text
    assert "| Method | `mine.dpo:DPO` |" in card_of(tiny_model(), tmp_path, {"method.name": "mine.dpo:DPO"}).text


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
    assert f'from_pretrained("lab/video", revision="{base.commit}"' in card.text
    assert not [file for file in hub.downloads if file.endswith(".safetensors")]
