"""The plan of one update, and its division among ranks. It is pure, so ranks agree on it without a message."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

from finetune.config.objective import ChunkSettings
from finetune.core.geometry import Size
from finetune.data import MicroBatch, Sample
from finetune.families.base import Denoiser, Family
from finetune.objectives.chunks import Chunk, chunks_of


@dataclass(frozen=True)
class Slot:
    """A micro-batch in its update."""

    samples: tuple[Sample, ...]
    positions: tuple[int, ...]  # of its samples in the update; these key their random draws
    size: Size  # of the latents that train


@dataclass(frozen=True)
class Pass:
    slot: Slot
    chunk: Chunk
    filler: bool = False  # borrows the shape, and counts for nothing

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.slot.samples), self.chunk.stop - self.chunk.start, *self.slot.size[1:]


@dataclass(frozen=True, kw_only=True)
class Update:
    step: int
    denoiser: Denoiser
    role: str  # the method's, whose turn it is
    slots: tuple[Slot, ...]
    frames_lost: int = 0  # pixel frames, to truncation

    @property
    def paths(self) -> list[str]:
        return [sample.path for slot in self.slots for sample in slot.samples]

    @property
    def preserves(self) -> bool:
        return any(sample.options.role == "preserve" for slot in self.slots for sample in slot.samples)

    @property
    def kind(self) -> str:
        kinds = {"image" if slot.size[0] == 1 else "video" for slot in self.slots}
        return kinds.pop() if len(kinds) == 1 else "mixed"

    def holding(self, positions: Collection[int], *, keep: bool = True) -> "Update":
        """Only the micro-batches that hold any of these positions, or only the others. Positions do not move."""
        slots = [slot for slot in self.slots if any(position in positions for position in slot.positions) == keep]
        return replace(self, slots=tuple(slots))


def build_update(
    step: int, batches: Iterable[MicroBatch], denoiser: Denoiser, role: str, family: Family, *, truncate: bool = False
) -> Update:
    """Where the family takes no batches, each sample is a micro-batch. It keeps its position, and so its draws."""
    geometry = family.geometry
    slots, count = [], 0
    for batch in batches:
        for samples in [batch.samples] if family.takes_batches else [(sample,) for sample in batch.samples]:
            positions = tuple(range(count, count + len(samples)))
            count += len(samples)
            slots.append(Slot(tuple(samples), positions, geometry.latent_size(batch.bucket.size)))
    lost = 0
    if truncate:
        shortest = min((slot.size[0] for slot in slots if slot.size[0] > 1), default=1)
        lost = sum(max(0, slot.size[0] - shortest) * len(slot.samples) for slot in slots) * geometry.time
        slots = [replace(slot, size=(min(slot.size[0], shortest), *slot.size[1:])) for slot in slots]
    return Update(step=step, denoiser=denoiser, role=role, slots=tuple(slots), frames_lost=lost)


def whose_turn(denoisers: Sequence[Denoiser], step: int) -> Denoiser:
    """Denoisers take turns, each spread as evenly over the steps (from 1) as its share allows."""
    turn = step - 1
    for index, denoiser in enumerate(denoisers[:-1]):
        share = denoiser.share / sum(other.share for other in denoisers[index:])
        taken = ceil(turn * share)
        if ceil((turn + 1) * share) > taken:
            return denoiser
        turn -= taken
    return denoisers[-1]


def share_out(
    slots: Iterable[Slot], chunks: ChunkSettings | None, ranks: int, group_size: int = 1
) -> list[list[list[Pass]]]:
    """For each data rank, its groups of passes. All ranks get groups of the same lengths, with fillers where need be.

    Forwards are dealt in rounds from the largest down, since sharded ranks wait for each other in every pass. A
    group holds up to `group_size` rounds. If that is above 1, all its passes have one shape, on all ranks.
    """
    passes = [Pass(slot, chunk) for slot in slots for chunk in chunks_of(slot.size[0], chunks)]
    piles: dict[tuple[int, ...], list[Pass]] = {}
    for one in sorted(passes, key=lambda one: -prod(one.shape) * prod(one.shape[1:])):
        piles.setdefault(one.shape if group_size > 1 else (), []).append(one)
    shares: list[list[list[Pass]]] = [[] for _ in range(ranks)]
    for pile in piles.values():
        pile += [replace(pile[-1], filler=True)] * (-len(pile) % ranks)
        rounds = [pile[start : start + ranks] for start in range(0, len(pile), ranks)]
        for dealt in rounds[1::2]:
            dealt.reverse()  # back and forth, so that no rank gets the largest of every round
        for rank, share in enumerate(shares):
            own = [dealt[rank] for dealt in rounds]
            share += [own[start : start + group_size] for start in range(0, len(own), group_size)]
    return shares
