"""How sound becomes latents, and how long both are beside a clip."""

from dataclasses import dataclass

AUDIO = "audio"  # the name of the sound's stream in a batch


@dataclass(frozen=True, kw_only=True)
class AudioGeometry:
    """A model's sound. Its latents are [B,C,T,M,1], so that they are noised and scored as a video's are."""

    sample_rate: int  # of the waveform that the encoder takes
    waveform_channels: int  # 1 for mono, 2 for stereo
    latent_rate: float  # latents per second
    channels: int  # C
    width: int  # M: mel bands, or left and right
    shift: float = 1.0  # of the sound's noise levels, on top of the video's

    def latents(self, frames: int, fps: float) -> int:
        """T, as the stock pipelines count it. A still at a high rate keeps one."""
        return max(1, round(frames / fps * self.latent_rate))

    def latent_shape(self, frames: int, fps: float) -> tuple[int, int, int, int]:
        return self.channels, self.latents(frames, fps), self.width, 1

    def samples(self, frames: int, fps: float) -> int:
        """The length of the waveform that lasts as long as these frames."""
        return round(frames / fps * self.sample_rate)
