"""The tiles and steps of sequence_filter.cu."""

from functools import cached_property
from math import gcd

from convkernels.algorithms.products.sequence_tiles import CHUNK, ROWS, Tiles
from convkernels.algorithms.products.windows import reads_padding
from convkernels.program import Constant

PIXELS_A_STEP = 64
_FEWEST_STEPS_A_PIECE, _MOST_ROUNDS = 4, 6
_TEMPORARY_BYTE_US = 4e-7


class FilterTiles(Tiles):
    @property
    def slices(self) -> list[tuple[int, int]]:
        return [(fragment, 0) for fragment in range(PIXELS_A_STEP // 16)]

    @property
    def lines(self) -> int:
        return -(-(ROWS + self.group - gcd(ROWS, self.group)) // self.group)

    @property
    def stretch(self) -> int:
        return (PIXELS_A_STEP - 1) * self.stride + (self.group - 1) * self.axis.dilation + 1

    @property
    def line_pitch(self) -> int:
        return CHUNK * (self.chunks + (3 - self.chunks) % (8 if self.group > 2 else 2))

    @property
    def outlet_bytes(self) -> int:
        return 0

    @property
    def down(self) -> int:
        return -(-self.form.x_per_group * self.axis.window // ROWS)

    @property
    def steps_a_sample(self) -> int:
        return -(-self.axis.y // PIXELS_A_STEP)

    @property
    def steps(self) -> int:
        return self.form.batch * self.steps_a_sample

    @cached_property
    def pieces(self) -> int:
        """Into how many the sum is cut, to fill whole rounds of tiles."""
        tiles, most = self.down * self.across, self.steps // _FEWEST_STEPS_A_PIECE
        filling = (rounds * self.target.sm_count // tiles for rounds in range(_MOST_ROUNDS + 1))
        return min((max(1, min(most, pieces)) for pieces in filling), key=self._estimate_us)

    @property
    def count(self) -> int:
        return self.down * self.across * self.pieces

    @property
    def estimate_us(self) -> float:
        return self._estimate_us(self.pieces)

    def _estimate_us(self, pieces: int) -> float:
        tiles = self.down * self.across * pieces
        partial_bytes = 2 * 4 * ROWS * self.columns * tiles if pieces > 1 else 0
        feature_bytes = 2 * 2 * self.steps * PIXELS_A_STEP * self.across * self.columns
        tile_us = self.tile_us(-(-self.steps // pieces))
        rounds = -(-tiles // self.target.sm_count)
        return rounds * tile_us + (partial_bytes + feature_bytes) * _TEMPORARY_BYTE_US

    def constants(self) -> dict[str, Constant]:
        return {
            **super().constants(),
            "TAPS": self.axis.window,
            "GROUP": self.group,
            "DILATION": self.axis.dilation,
            "PAD": self.axis.pad,
            "PADDED": reads_padding(self.form),
            "INSIDE": self.axis.y + min(0, -self.axis.pad_after // self.stride),
            "FEATURE_LENGTH": self.axis.y,
            "STEPS_A_SAMPLE": self.steps_a_sample,
            "STEPS": self.steps,
            "PIECES": self.pieces,
        }
