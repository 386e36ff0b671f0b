from diffusers import SkyReelsV2DiffusionForcingPipeline, SkyReelsV2Transformer3DModel

from tests.support.tiny import wan
from tests.support.tiny.contract import Released


def diffusion_forcing():
    transformer = SkyReelsV2Transformer3DModel(**wan.SHAPE, inject_sample_info=True)
    return SkyReelsV2DiffusionForcingPipeline(**wan.common(8.0), transformer=transformer)


RELEASED = {
    "Skywork/SkyReels-V2-DF-1.3B-540P-Diffusers": Released(
        "skyreels-df", 1.436, {**wan.SMALL, "inject_sample_info": True}
    ),
    "Skywork/SkyReels-V2-DF-14B-540P-Diffusers": Released(
        "skyreels-df", 14.288, {"num_layers": 40, "num_attention_heads": 40, "ffn_dim": 13824}
    ),
}
