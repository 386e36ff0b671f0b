"""What the contract suite must be told about a variant. Most need nothing."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Contract:
    """Decorate a variant's builder with it, to change these defaults."""

    recipe: dict = field(default_factory=dict)  # dotted recipe keys, such as {"model.task": "i2v"}
    size: tuple | None = None  # frames, height, width; default: 3 latent frames of 2 x 3 tokens
    load: Callable = dict  # returns more arguments of the stock pipeline's `from_pretrained`
    stock: Callable | None = None  # (folder) -> the stock pipeline, where `from_pretrained` alone does not load it
    sampling: Callable = nullcontext  # returns a context in which `Family.pipeline` can be built
    call: dict = field(default_factory=dict)  # more arguments of its call, to make it feed the denoiser as we train it
    arguments: Callable | None = None  # (variant) -> the arguments that give its call the variant's conditions
    conditions: Callable | None = None  # (variant, caption) -> more of a batch's conditions, or others
    known: Callable = lambda variant: {}  # the frames between the first and the last that it is given, by number
    last_image: int = -1  # the frame of the clip that stands where its call puts a last image
    recorded: Callable = nullcontext  # returns a context in which its call feeds the denoiser as we train it
    extra_steps: int = 0  # by how many `num_inference_steps` exceeds the denoiser's calls
    pixels: Callable = lambda pixels: pixels  # from [-1, 1] to what the stock VAE takes
    sound: Callable | None = None  # (stock pipeline, waveform) -> the latents that its audio VAE decodes, time third
    respelled: tuple = ()  # the denoiser's arguments that `pack` may give in another form, if the output is the same
    empty_prompt: str = ""  # what stands for it, where the stock pipeline cannot run without one
    cuts_text: bool = True  # whether captions are cut and padded to one length
    seeds_pictures: bool = False  # whether its draw from a given picture's posterior is the same every time
    levels: Callable | None = None  # (scheduler, step) -> that step's noise level
    given_level: float = 0.0  # of a given first frame
    masks: dict = field(default_factory=dict)  # the denoiser's arguments whose padding is not cached, and their masks
    landing: float = 1e-4  # how near the stock sampler ends to the clean latent
    inputs: float = 1e-4  # how near our arguments of the denoiser are to the stock ones

    def __call__(self, build):
        build.contract = self
        return build


@dataclass(frozen=True)
class Released:
    """A released model, as a variant with other configs. Each fixture module lists its own in `RELEASED`."""

    variant: str
    billions: float  # of parameters in each denoiser
    transformer: dict  # the keys that differ from the class's defaults
    vae: dict = field(default_factory=dict)  # likewise
    others: dict = field(default_factory=dict)  # the configs of further components, by name
    index: dict = field(default_factory=dict)  # the settings of its pipeline that differ from the variant's
