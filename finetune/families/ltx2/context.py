"""How context ranks share LTX-2's two sequences.

diffusers' own plan knows only 3-D rope, and leaves the sound, per-token timesteps and the cross-modal rope whole.
"""

from collections.abc import Mapping
from math import gcd
from typing import Any

from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput

from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO
from finetune.core.splits import ContextSplit, TokenStream

_TOKENS = ContextParallelInput(split_dim=1, expected_dims=3)
_PER_TOKEN = ContextParallelInput(split_dim=1, expected_dims=2)
_ROPES = ("rope", "audio_rope", "cross_attn_rope", "cross_attn_audio_rope")
_PLAN = {
    "": {
        **dict.fromkeys(("hidden_states", "audio_hidden_states", "video_keyframes_mask"), _TOKENS),
        **dict.fromkeys(("timestep", "audio_timestep"), _PER_TOKEN),
        "video_self_attention_mask": ContextParallelInput(split_dim=2, expected_dims=3),  # with its keys
    },
    # Coordinates have one shape for both kinds of rope, and a rank then works out only its own angles.
    **{rope: {"coords": ContextParallelInput(split_dim=2, expected_dims=4)} for rope in _ROPES},
    **dict.fromkeys(("proj_out", "audio_proj_out"), ContextParallelOutput(gather_dim=1, expected_dims=3)),
}


def split(config: Mapping[str, Any]) -> ContextSplit:
    """Every rank holds both texts whole, so attention to them needs no exchange."""
    video, audio = (VIDEO,), (AUDIO,)
    return ContextSplit(
        plan=_PLAN,
        heads=gcd(config["num_attention_heads"], config["audio_num_attention_heads"]),
        streams={
            VIDEO: TokenStream("hidden_states", "proj_out"),
            AUDIO: TokenStream("audio_hidden_states", "audio_proj_out"),
        },
        attention={
            "*.attn1": (video, video),
            "*.audio_attn1": (audio, audio),
            "*.audio_to_video_attn": (video, audio),
            "*.video_to_audio_attn": (audio, video),
        },
    )
