"""The job that most people run, through a run's whole life: Wan 2.2 A14B on real footage and two GPUs.

The model is the released one's configs (FINETUNE_TEST_CONFIGS), made shallow and narrow, with random weights.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from filelock import FileLock
from transformers import UMT5Config, UMT5EncoderModel

from tests.support.launches import ACCELERATE, ROOT, gpu_environment, steps_logged, wait_until
from tests.support.ranks import free_port
from tests.support.runs import metrics, status
from tests.support.tiny.parts import VOCABULARY, byte_tokenizer

CONFIGS = os.environ.get("FINETUNE_TEST_CONFIGS")
pytestmark = [
    *(pytest.mark.gpu, pytest.mark.slow, pytest.mark.full),
    pytest.mark.skipif(not CONFIGS, reason="FINETUNE_TEST_CONFIGS is not set"),
]


def save_shrunk(released, folder):
    def config(name, file="config.json", **smaller):
        return json.loads((released / name / file).read_text()) | smaller

    torch.manual_seed(0)
    narrow = {"num_layers": 2, "num_attention_heads": 2, "ffn_dim": 128, "text_dim": 32}
    text = config("text_encoder", num_layers=1, num_heads=2, d_model=32, d_ff=32, vocab_size=VOCABULARY)
    WanPipeline(
        tokenizer=byte_tokenizer(),
        text_encoder=UMT5EncoderModel(UMT5Config(**text)).to(torch.bfloat16),
        vae=AutoencoderKLWan.from_config(config("vae", base_dim=8, num_res_blocks=1)),
        scheduler=UniPCMultistepScheduler.from_config(config("scheduler", "scheduler_config.json")),
        transformer=WanTransformer3DModel.from_config(config("transformer", **narrow)),
        transformer_2=WanTransformer3DModel.from_config(config("transformer_2", **narrow)),
        boundary_ratio=config("", "model_index.json")["boundary_ratio"],
    ).save_pretrained(folder)
    return folder


def test_a14b_trains_on_two_gpus_stops_moves_resumes_on_one_and_loads_in_diffusers(tmp_path, real_media):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = save_shrunk(Path(CONFIGS, "wan22-t2v-a14b"), tmp_path / "model")
    first, moved = tmp_path / "first", tmp_path / "moved"
    keys = [f"model.path={model}", f"data.sources={real_media / 'natural'}", "data.resolution=96", "data.frames=9"]
    train = ["finetune/train.py", "--recipe", "wan22-t2v-a14b-lora", *keys, "optimizer.lr=1e-2"]
    launch = [*ACCELERATE, f"--main_process_port={free_port()}", "--config_file=accelerate_configs/fsdp2.yaml"]
    options, log = {"cwd": ROOT, "env": gpu_environment()}, tmp_path / "log"

    with log.open("w") as output:
        launcher = subprocess.Popen([*launch, *train, f"output_dir={first}"], stderr=output, **options)
    wait_until(lambda: steps_logged(first) >= 4 or launcher.poll() is not None)
    launcher.send_signal(signal.SIGTERM)
    launcher.wait(120)
    with FileLock(first / ".lock", timeout=60):
        stopped = status(first)
    assert stopped["state"] == "stopped", log.read_text()
    assert "FSDP2 on 2 processes (shards 2), cuda, bf16" in log.read_text()

    first.rename(moved)
    steps = stopped["step"] + 4
    resume = [sys.executable, *train, f"output_dir={moved}", f"train.steps={steps}"]
    said = subprocess.run(resume, capture_output=True, text=True, **options).stderr
    assert status(moved) == {"version": 1, "state": "done", "step": steps}, said
    assert "one process, cuda, bf16" in said and f"from step {stopped['step']}" in said
    assert "Changed since" not in said
    lines = metrics(moved)
    assert [(line["step"], len(line["samples"]), line["skipped"]) for line in lines] == [
        (step, 2, False) for step in range(1, steps + 1)
    ]

    pipeline, videos = WanPipeline.from_pretrained(model, dtype=torch.float32), []
    call = {"height": 64, "width": 96, "num_frames": 5, "num_inference_steps": 4, "output_type": "pt"}
    for expert, second in ((None, False), ("high_noise", False), ("low_noise", True)):
        if expert:
            pipeline.load_lora_weights(moved / "export" / expert, adapter_name=expert, load_into_transformer_2=second)
        videos.append(pipeline("a bear", generator=torch.Generator().manual_seed(0), **call).frames)
    assert all(video.isfinite().all() for video in videos)
    assert not videos[0].allclose(videos[1], atol=1e-4) and not videos[1].allclose(videos[2], atol=1e-4)
