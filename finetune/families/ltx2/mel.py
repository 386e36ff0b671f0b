"""The log-mel spectrogram that LTX-2's audio VAE encodes. diffusers has only the way back from it."""

import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

_WINDOW = 1024  # samples, and the size of the FFT
_FLOOR = 1e-5


def log_mel(waveform: Tensor, *, sample_rate: int, hop: int, bands: int) -> Tensor:
    """[B,channels,samples] as [B,channels,1 + samples // hop,bands]. Frame j is centred on sample j * hop."""
    window = torch.hann_window(_WINDOW, device=waveform.device)
    spectrum = torch.stft(waveform.flatten(0, 1).float(), _WINDOW, hop, window=window, return_complex=True)
    filters = mel_filter_bank(_WINDOW // 2 + 1, bands, 0, sample_rate / 2, sample_rate, "slaney", "slaney")
    mel = spectrum.abs().transpose(1, 2) @ torch.tensor(filters, dtype=torch.float32).to(waveform.device)
    return mel.clamp(min=_FLOOR).log().unflatten(0, waveform.shape[:2])
