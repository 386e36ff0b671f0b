"""Running the audio encoder over the sound of clips."""

from typing import TYPE_CHECKING

from finetune.core.communicator import Communicator
from finetune.data.cache import Cache
from finetune.data.encoding import FREE_MEMORY, Failures, Write, in_memory
from finetune.data.file_index import FileIndex
from finetune.data.progress import progress
from finetune.data.sample import Sample
from finetune.data.sounds import VERDICTS, decode_sounds, sound_key

if TYPE_CHECKING:
    import torch

    from finetune.families.base import Family


def encode_sounds(
    family: "Family", device: "torch.device", samples: list[Sample], cache: Cache, write: Write, comm: Communicator
) -> Failures:
    """A window without sound gets an empty entry. Its picture still trains, so nothing here fails."""
    import torch

    from finetune.core.memory import free_memory

    audio, encode = cache.audio, None
    assert audio
    with (
        in_memory("encoding sound", FREE_MEMORY),
        FileIndex(cache.folder, VERDICTS, load=False) as verdicts,
        progress("Encoding sound", len(samples), comm) as bar,
    ):
        for sample, verdict, sound in decode_sounds(samples, audio, cache.survey.settings.workers):
            encoded = {}
            if sound is not None:
                encode = encode or family.audio_encoder(device)
                latents = encode(torch.from_numpy(sound.waveform), len(sound.heard))
                encoded = {"latents": latents.float(), "heard": torch.from_numpy(sound.heard)}
            verdicts.put(sound_key(sample, audio), verdict)
            write(cache.sound_entry(sample), encoded)
            bar.update()
    del encode
    free_memory(device)
    return {}
