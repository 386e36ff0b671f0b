import json
import math

import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel, WanPipeline
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from finetune.artifacts.export import write_export
from finetune.errors import UserError
from finetune.models.adapters import read_lora
from finetune.models.meta import build_meta_model
from finetune.models.skeleton import skeleton
from finetune.weights.lora import locate, read_adapters
from tests.support.exports import assert_same, loaded_deltas, random_lora, setup, true_deltas
from tests.support.hub import stand_in_hub
from tests.support.single_files import hunyuan15_denoiser

ORIGINAL = {"attn1.to_q": "self_attn.q", "attn2.to_out.0": "cross_attn.o", "ffn.net.0.proj": "ffn.0"}
Q = "transformer.blocks.0.attn1.to_q"


@pytest.fixture(scope="module")
def family(tiny_model):
    return setup(tiny_model(), "unused")[1]


def deltas(reference, family, denoiser="transformer"):
    return {name: up @ down for name, (down, up) in read_lora(reference, family, denoiser).items()}


def pair(module=Q, width=48):
    return {f"{module}.lora_A.weight": torch.ones(2, width), f"{module}.lora_B.weight": torch.ones(width, 2)}


@pytest.mark.parametrize(
    ("spell", "down", "up", "alpha"),
    [
        (lambda block, ours: f"transformer.{block}.{ours}", "lora_A", "lora_B", None),
        (lambda block, ours: f"{block}.{ours}", "lora.down", "lora.up", None),
        (lambda block, ours: f"{block}.{ORIGINAL[ours]}", "lora_A.default", "lora_B.default", None),
        (lambda block, ours: f"diffusion_model.{block}.{ORIGINAL[ours]}", "lora_A", "lora_B", None),
        (lambda block, ours: f"diffusion_model.{block}.{ORIGINAL[ours]}", "lora_down", "lora_up", 12),
        (lambda block, ours: f"lora_unet_{block}.{ORIGINAL[ours]}".replace(".", "_"), "lora_down", "lora_up", 1.0),
        (lambda block, ours: f"lora_unet__{block}.{ORIGINAL[ours]}".replace(".", "_"), "lora_down", "lora_up", 2),
        (lambda block, ours: f"pipe.dit.{block}.{ORIGINAL[ours]}", "lora_A.default", "lora_B.default", None),
        (lambda block, ours: f"transformer._orig_mod.{block}.{ours}", "lora_A", "lora_B", None),
        (lambda block, ours: f"module.{block}._checkpoint_wrapped_module._orig_mod.{ours}", "lora_A", "lora_B", None),
    ],
)
def test_every_naming_gives_the_same_modules_at_their_true_scale(family, tmp_path, spell, down, up, alpha):
    trained = random_lora(family, lambda name: name.endswith(tuple(ORIGINAL)))["transformer"]
    file = {}
    for block in (f"blocks.{index}" for index in range(4)):
        for ours in ORIGINAL:
            file[f"{spell(block, ours)}.{down}.weight"] = trained[f"{block}.{ours}.lora_A.weight"]
            file[f"{spell(block, ours)}.{up}.weight"] = trained[f"{block}.{ours}.lora_B.weight"]
            if alpha:
                file[f"{spell(block, ours)}.alpha"] = torch.tensor(alpha)
    save_file(file, tmp_path / "lora.safetensors")
    assert_same(deltas(tmp_path / "lora.safetensors", family), true_deltas(trained, (alpha or 4) / 4))


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("saver", ["pipeline", "model", "peft"])
def test_the_scale_in_metadata_is_honoured_per_module(family, tmp_path, saver, rslora):
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"blocks.1.attn1.to_q": 5}, "use_rslora": rslora}
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["to_q", "to_k"], init_lora_weights=False, **patterns)
    model = family.build_denoiser("transformer")
    if saver == "peft":
        get_peft_model(model, config).save_pretrained(tmp_path)
    else:
        model.add_adapter(config)
    if saver == "model":
        model.save_lora_adapter(tmp_path)
    if saver == "pipeline":
        layers = get_peft_model_state_dict(model)
        WanPipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config.to_dict())
    assert_same(deltas(tmp_path, family), loaded_deltas(model))


def test_diffsynths_vace_lora(tiny_model, tmp_path):
    save_file(
        pair("pipe.vace.vace_blocks.0.before_proj") | pair("vace_blocks.1.self_attn.o"), tmp_path / "a.safetensors"
    )
    expected = dict.fromkeys(("vace_blocks.0.proj_in", "vace_blocks.1.attn1.to_out.0"), torch.full((48, 48), 2.0))
    assert_same(
        deltas(tmp_path, setup(tiny_model("wan21-vace"), tmp_path, {"data.inputs": {"control": "aligned"}})[1]),
        expected,
    )


def test_finetrainers_metadata(family, tmp_path):
    save_file(pair(), tmp_path / "a.safetensors", {"lora_config": json.dumps({"r": 2, "lora_alpha": 6})})
    assert_same(deltas(tmp_path, family), {"blocks.0.attn1.to_q": torch.full((48, 48), 6.0)})


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (pair() | pair("transformer.blocks.9.attn1.to_q"), "1 of its 2 adapters match no linear layer"),
        (pair() | pair("text_encoder.encoder.block.0.q"), "text_encoder"),
        (pair("diffusion_model.blocks.0.self_attn.q") | pair("diffusion_model.blocks.0.cross_attn.k_img"), "k_img"),
        (pair() | {f"{Q}.dora_scale": torch.ones(48)}, "dora_scale.* would be lost"),
        (pair() | {f"{Q}.lora_B.bias": torch.ones(48)}, "would be lost"),
        (pair() | {"diffusion_model.blocks.0.norm3.diff": torch.ones(48)}, "would be lost"),
        (pair() | pair("diffusion_model.blocks.0.self_attn.q"), "two adapters"),
        (pair() | {f"{Q}.lora_B.weight": torch.full((48, 2), math.nan)}, "non-finite"),
        (pair() | {f"{Q}.alpha": torch.tensor(math.inf)}, "non-finite"),
        (pair() | {f"{Q}.alpha": torch.ones(2)}, "would be lost"),
        (pair(width=64), "another size"),
        (pair("my_net.inner.blocks.0.self_attn.q"), "All of them would without the prefix 'my_net.inner.'"),
        (pair("transformer.transformer_blocks.0.attn.to_q"), "Use a LoRA that was made for this model"),
        ({f"{Q}.lora_A.weight": torch.ones(2, 48)}, "half of the adapter"),
        ({f"{Q}.weight": torch.ones(48, 48)}, "holds no LoRA"),
    ],
)
def test_nothing_is_dropped(family, tmp_path, tensors, words):
    save_file(tensors, tmp_path / "lora.safetensors")
    with pytest.raises(UserError, match=words):
        read_lora(tmp_path / "lora.safetensors", family, "transformer")


def test_a_reference_must_name_one_safetensors_file(family, tmp_path):
    def refused(reference, words):
        with pytest.raises(UserError, match=words):
            read_lora(reference, family, "transformer")

    refused(tmp_path / "nowhere", "does not exist")
    refused("loras/mine.safetensors", "does not exist")
    refused(tmp_path, "has no .safetensors file")
    torch.save(pair(), tmp_path / "lora.bin")
    refused(tmp_path / "lora.bin", "pickled")
    for name in ("a", "b"):
        save_file(pair(), tmp_path / f"{name}.safetensors")
    refused(tmp_path, "several files: a.safetensors, b.safetensors")
    save_file(pair(), tmp_path / "added_modules.safetensors")
    refused(tmp_path, "several files: a.safetensors, b.safetensors\\. Name")


def test_each_expert_takes_its_own_file_from_a_folder_or_the_hub(tiny_model, tmp_path, monkeypatch):
    recipe, both = setup(tiny_model("wan22-a14b-t2v"), tmp_path)
    _, low = setup(tiny_model("wan22-a14b-t2v"), tmp_path, {"model.experts": "low"})
    trained = random_lora(both, lambda name: name.endswith("attn1.to_q"))
    folder = write_export(tmp_path / "export", recipe, both, trained, step=1)
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("me/lora", folder)
        for root in (folder, "me/lora"):
            for name in trained:
                assert_same(deltas(root, both, name), true_deltas(trained[name]))
            for one in (f"{root}/low_noise", f"{root}/low_noise/pytorch_lora_weights.safetensors"):
                assert_same(deltas(one, low, "transformer_2"), true_deltas(trained["transformer_2"]))
                with pytest.raises(UserError, match="has two experts"):
                    deltas(one, both)
        with pytest.raises(UserError, match="hf auth login"):
            deltas("me/missing", both)
        hub.failure = 503
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
        assert_same(deltas("me/lora", both), true_deltas(trained["transformer"]))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert_same(deltas("me/lora", both), true_deltas(trained["transformer"]))


def write_named(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(pair(), folder / f"{name}.safetensors")


def chosen(reference, alone=False):
    return [locate(str(reference), label, alone=alone).stem for label in ("high_noise", "low_noise")]


@pytest.mark.parametrize(
    "names",
    [
        ["high_noise_model", "low_noise_model"],
        ["Wan2.2-Fox-HIGH-v2", "Wan2.2-Fox-LOW-v2"],
        ["foxHighNoise", "foxLowNoise"],
        ["fox_H", "fox_L"],
        ["fox hn", "fox ln"],
        ["low_poly_high", "low_poly_low"],
        ["high_heels_high_noise", "high_heels_low_noise"],
    ],
)
def test_a_downloaded_pair_is_found_by_its_names(tmp_path, names):
    write_named(tmp_path, *names)
    assert chosen(tmp_path) == chosen(tmp_path, alone=True) == names
    write_named(tmp_path, "other", "cat_high", "cat_low")
    assert [chosen(tmp_path / f"{name}.safetensors") for name in names] == [names, names]
    with pytest.raises(UserError, match="several files"):
        chosen(tmp_path)


def test_two_files_are_a_pair_only_if_their_names_say_so(tmp_path):
    write_named(tmp_path / "epochs", "fox_high_e30", "fox_low_e45")
    assert chosen(tmp_path / "epochs") == ["fox_high_e30", "fox_low_e45"]
    write_named(tmp_path / "unlike", "high_heels", "low_poly")
    with pytest.raises(UserError, match="has no pair of files among high_heels"):
        chosen(tmp_path / "unlike")
    write_named(tmp_path / "half", "fox_high_noise", "cat_low_noise")
    with pytest.raises(UserError, match="is one LoRA, and this run has two experts"):
        chosen(tmp_path / "half/fox_high_noise.safetensors")


@pytest.mark.parametrize(
    ("name", "metadata"),
    [("fox_HighNoise", None), ("high_noise/fox", None), ("renamed_low_noise", {"expert": "high_noise"})],
)
def test_a_file_of_the_other_expert_gets_a_warning(tmp_path, caplog, name, metadata):
    file = tmp_path / f"{name}.safetensors"
    file.parent.mkdir(exist_ok=True)
    save_file(pair(), file, metadata)
    locate(str(file), "high_noise", alone=True)
    assert not caplog.text
    locate(str(file), "low_noise", alone=True)
    assert "seems to be for the high_noise expert" in caplog.text


def test_a_pair_on_the_hub(tmp_path, monkeypatch):
    write_named(tmp_path / "repo", "v1/fox_high", "v1/fox_low", "v1/cat_high", "v2/fox_high", "v2/fox_low")
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("me/loras", tmp_path / "repo")
        assert chosen("me/loras/v2") == chosen("me/loras/v1/fox_low.safetensors") == ["fox_high", "fox_low"]


@pytest.mark.parametrize("fused", [False, True], ids=["as trained", "converted for ComfyUI"])
def test_musubi_tuners_hunyuan_video_15(tiny_model, tmp_path, fused):
    recipe, family = setup(
        tiny_model("hunyuan-video15"), tmp_path, {"lora.init_from": tmp_path, "lora.targets": ["to_q"]}
    )
    zeros = {name: torch.zeros(t.shape) for name, t in skeleton(family, "transformer").state_dict().items()}
    file, expected, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, weight in hunyuan15_denoiser(zeros, fused).items():
        if name.startswith("double_blocks.") and weight.ndim == 2:
            down, up = (torch.randn(shape, generator=generator) for shape in ((2, weight.shape[1]), (len(weight), 2)))
            module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            file |= {
                f"{module}.lora_down.weight": down,
                f"{module}.lora_up.weight": up,
                f"{module}.alpha": torch.tensor(1.0),
            }
            expected[name] = up @ down / 2
    assert f"lora_unet_double_blocks_1_txt_attn_{'qkv' if fused else 'k'}.alpha" in file
    save_file(file, tmp_path / "lora.safetensors")
    found = {f"{name}.weight": delta for name, delta in deltas(tmp_path, family).items()}
    assert_same(
        {name: delta for name, delta in hunyuan15_denoiser(zeros | found, fused).items() if delta.any()}, expected
    )
    # It trains on, but for the last block's text layers, which nothing reads.
    start = true_deltas(build_meta_model("transformer", family, recipe.lora, recipe.seed).new_values)
    unused = ("transformer_blocks.1.ff_context", "transformer_blocks.1.attn.to_add_out")
    assert_same(
        {f"{name}.weight": delta for name, delta in start.items() if delta.any()},
        {name: delta for name, delta in found.items() if not name.startswith(unused)},
    )


# Rows and columns, in Flux's own names.
FLUX_LAYERS = {
    "img_in": (3072, 64),
    "txt_in": (3072, 4096),
    "time_in.in_layer": (3072, 256),
    "guidance_in.in_layer": (3072, 256),
    "vector_in.out_layer": (3072, 3072),
    **{
        f"double_blocks.0.{side}_{name}": shape
        for side in ("img", "txt")
        for name, shape in {
            "mod.lin": (18432, 3072),
            "attn.qkv": (9216, 3072),
            "attn.proj": (3072, 3072),
            "mlp.0": (12288, 3072),
            "mlp.2": (3072, 12288),
        }.items()
    },
    "single_blocks.0.modulation.lin": (9216, 3072),
    "single_blocks.0.linear1": (21504, 3072),
    "single_blocks.0.linear2": (3072, 15360),
    "final_layer.adaLN_modulation.1": (6144, 3072),
    "final_layer.linear": (64, 3072),
}


class _Checkpoint(dict):
    """Whatever it lacks is zeros, in as many rows as the converter may split."""

    def pop(self, name):
        return super().pop(name, torch.zeros(21504))


def test_ai_toolkits_flux_in_original_names_changes_what_diffusers_converts_it_to(tmp_path):
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    generator, file, changes = torch.Generator().manual_seed(0), {}, _Checkpoint()
    # Three columns stand for each change of a weight. The converter only moves rows.
    for name, (rows, columns) in FLUX_LAYERS.items():
        down, up = torch.randn(2, columns, generator=generator), torch.randn(rows, 2, generator=generator)
        file |= {f"diffusion_model.{name}.lora_A.weight": down, f"diffusion_model.{name}.lora_B.weight": up}
        changes[f"{name}.weight"] = up @ down[:, :3]
    save_file(file, path := tmp_path / "lora.safetensors")
    converted = convert_flux_transformer_checkpoint_to_diffusers(changes)
    found = read_adapters(path, model, FluxPipeline.lora_state_dict)
    assert_same(
        {f"{name}.weight": up @ down[:, :3] for name, (down, up) in found.items()},
        {name: change for name, change in converted.items() if change.any()},
    )


@pytest.mark.parametrize("naming", ["kohya", "xlabs"])
def test_other_flux_namings(tmp_path, naming):
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=1)
    down, up = torch.rand(2, 128), torch.rand(3 * 128, 2)
    name = "lora_unet_double_blocks_0_img_attn_qkv"
    tensors = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up / 3, f"{name}.alpha": torch.tensor(6.0)}
    if naming == "xlabs":
        name = "double_blocks.0.processor.qkv_lora1"
        tensors = {f"{name}.down.weight": down, f"{name}.up.weight": up}
    save_file(tensors, path := tmp_path / "lora.safetensors")
    found = {name: b @ a for name, (a, b) in read_adapters(path, model, FluxPipeline.lora_state_dict).items()}
    assert_same(found, {f"transformer_blocks.0.attn.to_{x}": b @ down for x, b in zip("qkv", up.chunk(3), strict=True)})

    name = "lora_unet_double_blocks_0_unknown"
    save_file(tensors | {f"{name}.lora_down.weight": down + 1, f"{name}.lora_up.weight": up + 1}, path)
    with pytest.raises(UserError, match="match no linear layer"):
        read_adapters(path, model, FluxPipeline.lora_state_dict)
