"""Run folders with made-up numbers, for tests of what reads them."""

import json

import numpy as np
from PIL import Image

from finetune.artifacts.video import write_video

MARKUP = "<script>document.title = 'ran'</script><img src=missing.png> \"quoted\" {{ 7 * 7 }} 猫"
PROMPTS = ("a paper boat drifts down a rainy street", MARKUP)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def update(step, rng, samples=2):
    levels = rng.random(samples)
    losses = (0.1 + levels**2) * (0.5 + 30 / (step + 60)) * rng.lognormal(0, 0.2, samples)
    kind, norm = ("image", 0.9) if step % 3 == 0 else ("video", 0.2)
    norm *= rng.lognormal(0, 0.3)
    seconds = rng.lognormal(1, 0.05)
    return {
        "step": step,
        "loss": losses.mean(),
        "grad_norm": norm,
        f"grad_norm_{kind}": norm,
        "lr": 1e-4 * min(1, step / 20),
        "skipped": False,
        "samples": [f"clips/{(step * samples + index) % 997:05d}.mp4" for index in range(samples)],
        "dropped": [],
        "seconds": seconds,
        "tokens_per_second": 14040 / seconds,
        "denoiser": "transformer",
        "levels": levels.tolist(),
        "losses": losses.tolist(),
        "values": {},
    }


def make_run(folder):
    """300 steps with every part. Step 200 is the best that is saved; step 150 scored lower but was not saved."""
    rng = np.random.default_rng(0)
    updates = [update(step, rng) for step in range(1, 301)]
    for line in updates:
        line["values"] = {MARKUP: rng.normal()}
    updates[40] |= {"skipped": True, "loss": None, "grad_norm": None, "samples": ["clips/bad.mp4", MARKUP]}
    updates[90] |= {"dropped": ["clips/bad.mp4"]}
    write_lines(folder / "metrics.jsonl", updates)

    validations = []
    for step, loss in {0: 0.5, 100: 0.36, 150: 0.3, 200: 0.32, 300: 0.35}.items():
        samples = [
            {"prompt": text, "file": f"samples/step-{step:06d}/prompt-{i:02d}.mp4"} for i, text in enumerate(PROMPTS)
        ]
        if step == 100:
            samples[0] = {"prompt": PROMPTS[0], "error": f"out of memory {MARKUP}"}
        for sample in samples:
            if "file" in sample:
                write_video(folder / sample["file"], np.full((8, 33, 48, 3), (200, 40, 60), np.uint8), 8)
        by_level = {str(level): loss * (0.5 + level) for level in (0.1, 0.5, 0.9)}
        validations.append({"step": step, "loss": loss, "by_level": by_level, "samples": samples})
    write_lines(folder / "validation.jsonl", validations)

    for step in (100, 200, 300):
        (folder / f"snapshots/step-{step:06d}").mkdir(parents=True)
        (folder / f"snapshots/step-{step:06d}/pytorch_lora_weights.safetensors").touch()
    buckets = [
        {"frames": 33, "height": 480, "width": 832, "batch_size": 1, "samples": 640, "tokens": 14040},
        {"frames": 1, "height": 480, "width": 832, "batch_size": 8, "samples": 357, "tokens": 1560},
    ]
    summary = {"version": 1, "layout": "FSDP2 on 2 processes", "precision": "bf16", "buckets": buckets}
    summary |= {"trainable_parameters": 43_745_280, "total_parameters": 1_462_742_080}
    summary |= {"skipped": [{"path": MARKUP, "reason": f"has no caption {MARKUP}"}]}
    write_lines(folder / "summary.json", [summary])
    write_lines(folder / "status.json", [{"version": 1, "state": "stopped", "step": 300, "message": MARKUP}])
    recipe = {
        "model": {"path": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"},
        "train": {"steps": 2000},
        "data": {"default_caption": MARKUP},
    }
    write_lines(folder / "recipe.yaml", [recipe])
    return folder


def make_experts_run(folder, *, lr=1e-4, steps=200, state="done"):
    """Two experts in turns, with a control video and a reference. `clips/00007.mp4` has twice the usual loss."""
    rng, experts = np.random.default_rng(steps), (("transformer_2", "low_noise"), ("transformer", "high_noise"))
    updates = []
    for step in range(1, steps + 1):
        denoiser, expert = experts[step % 2]
        files = rng.integers(0, 30, 2)
        levels = rng.uniform(0.875, 1, 2) if step % 2 else rng.uniform(0, 0.875, 2)
        losses = (
            (0.1 + levels**2) * (0.5 + 30 / (step * lr / 1e-4 + 60)) * rng.lognormal(0, 0.1, 2) * (1 + (files == 7))
        )
        line = update(step, rng) | {"epoch": step / 16, "denoiser": denoiser, "expert": expert, "lr": lr}
        line |= {"samples": [f"clips/{file:05d}.mp4" for file in files], "levels": levels.tolist()}
        updates.append(line | {"losses": losses.tolist(), "loss": losses.mean()})
    write_lines(folder / "metrics.jsonl", updates)

    frames = np.full((8, 32, 48, 3), (40, min(255, 1e6 * lr), 200), np.uint8)
    write_video(folder / "samples/control.mp4", np.full_like(frames, 128), 8)
    Image.new("RGB", (32, 32), "orange").save(folder / "samples/reference.png")
    validations = []
    for step in range(0, steps + 1, 100):
        samples = [{"prompt": text, "file": f"samples/{step}-{index}.mp4"} for index, text in enumerate(PROMPTS)]
        samples[0]["inputs"] = {"control": "samples/control.mp4", MARKUP: "samples/reference.png"}
        for sample in samples:
            write_video(folder / sample["file"], frames, 8)
        loss = 0.2 + 20 / (step * lr / 1e-4 + 100)
        by_expert = {"high_noise": 1.5 * loss, "low_noise": 0.5 * loss}
        validations.append({"step": step, "loss": loss, "by_expert": by_expert, "samples": samples})
        (folder / f"snapshots/step-{step:06d}").mkdir(parents=True)
    write_lines(folder / "validation.jsonl", validations)
    write_lines(folder / "status.json", [{"version": 1, "state": state, "step": steps}])
    recipe = {"output_dir": str(folder), "seed": 0, "optimizer": {"lr": lr}, "train": {"steps": 400, "epochs": 25}}
    write_lines(folder / "recipe.yaml", [recipe | {"data": {"default_caption": f"{MARKUP} {steps}"}}])
    return folder


def make_sound_run(folder, *, best="loss"):
    """Of 20 clips the even ones have sound. Clip 7's picture and clip 4's sound have twice the usual loss.

    The held-out video loss is lowest at step 200, the audio loss at step 0, and their sum at step 100.
    """
    rng, updates = np.random.default_rng(0), []
    for step in range(1, 201):
        line, files = update(step, rng), rng.integers(0, 20, 2)
        usual = (0.1 + np.array(line["levels"]) ** 2) * rng.lognormal(0, 0.05, (2, 2))
        video, audio = usual[0] * (1 + (files == 7)), 3 * usual[1] * (1 + (files == 4)) * (files % 2 == 0)
        line |= {"samples": [f"clips/{file}.mp4" for file in files], "losses": (video + audio).tolist()}
        line |= {"video_losses": video.tolist(), "audio_losses": [loss or None for loss in audio.tolist()]}
        line["values"] = {"video": video.mean()} | ({"audio": audio[audio > 0].mean()} if audio.any() else {})
        updates.append(line | {"loss": (video + audio).mean()})
    write_lines(folder / "metrics.jsonl", updates)

    frames, validations = np.full((16, 32, 48, 3), (200, 40, 60), np.uint8), []
    tone = 0.3 * np.sin(2 * np.pi * 440 * np.arange(48000) / 24000)[None]
    write_video(folder / "samples/silent.mp4", frames, 8)
    for step, (video, audio) in {0: (0.9, 0.5), 100: (0.4, 0.6), 200: (0.3, 0.8)}.items():
        write_video(folder / f"samples/{step}.mp4", frames, 8, audio=tone, sample_rate=24000)
        samples = [{"prompt": "a bell", "file": f"samples/{step}.mp4", "audio": True}]
        samples.append({"prompt": "a stone", "file": "samples/silent.mp4"})
        by_stream = {"video": video, "audio": audio}
        validations.append({"step": step, "loss": video + audio, "by_stream": by_stream, "samples": samples})
        (folder / f"snapshots/step-{step:06d}").mkdir(parents=True)
    write_lines(folder / "validation.jsonl", validations)
    write_lines(folder / "status.json", [{"version": 1, "state": "done", "step": 200}])
    write_lines(folder / "recipe.yaml", [{"validation": {"best": best}}])
    return folder
