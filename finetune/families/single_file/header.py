"""The header of a safetensors file, and what a file is if it has none."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from finetune.errors import UserError

_PICKLE = "a pickled PyTorch checkpoint, which can run code when it is opened. Use a .safetensors version of it"
_OTHER_FILES = {
    b"GGUF": "a GGUF file, whose block-quantised weights cannot be trained from. Use an fp16, bf16 or fp8 .safetensors",
    b"PK\x03\x04": _PICKLE,
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself",
    b"<": "a web page, not the weights. Download the file itself, signed in if the model is gated",
}


@dataclass(frozen=True)
class Header:
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]  # in safetensors' words: F32, BF16, F8_E4M3
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """Reads no tensor. Raises a UserError that says what the file looks like, unless it is whole safetensors."""
    if not path.is_file():
        raise UserError(f"{path} is {'a folder' if path.is_dir() else 'missing'}. Name a .safetensors file.")
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return Header(
                shapes={name: tuple(tensor.get_shape()) for name, tensor in slices.items()},
                dtypes={name: tensor.get_dtype() for name, tensor in slices.items()},
                metadata=file.metadata() or {},
            )
    except SafetensorError as error:
        raise UserError(f"{path} is {_what_it_is(path, error)}.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}. Check its permissions.") from None


def _what_it_is(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if len(start) < 9 or start[8:10] == b'{"':
        size = path.stat().st_size
        return f"a truncated or damaged safetensors file of {size:,} bytes ({error}). Download it again"
    known = (words for mark, words in _OTHER_FILES.items() if start.startswith(mark))
    return next(known, "not a safetensors file. Name one that is")
