"""The table of instruction sets that the C++ kernels are compiled for, fastest first."""

from dataclasses import dataclass
from typing import NamedTuple


class Prefetch(NamedTuple):
    """How each stream of weights is fetched. The wrong choice slows decoding by up to a fifth."""

    bytes_ahead: int
    cache_level: int


_NEAR_INTO_L1 = Prefetch(256, 1)
_FAR_INTO_L1 = Prefetch(1536, 1)
_FAR_INTO_L2 = Prefetch(3072, 2)


@dataclass(frozen=True, slots=True)
class Isa:
    name: str
    section: str  # Its part of native/isa.h.
    lanes: int  # Floats in a vector.
    tile_rows: int  # The sums of a tile, rows x vectors, must leave a few registers free.
    tile_vectors: int
    x86_features: tuple[str, ...] = ()
    other_macros: tuple[str, ...] = ()
    winograd: bool = False  # It pays where adders have ports of their own: native/winograd.h.
    prefetch: Prefetch = _NEAR_INTO_L1

    @property
    def macros(self) -> set[str]:
        """What a compiler defines when the CPU can run this instruction set."""
        return {f"__{feature.upper()}__" for feature in self.x86_features} | {*self.other_macros}

    @property
    def flags(self) -> list[str]:
        return [
            f"-DISA_{self.section}",
            f"-DLANES={self.lanes}",
            f"-DTILE_ROWS={self.tile_rows}",
            f"-DTILE_VECTORS={self.tile_vectors}",
            f"-DWINOGRAD={int(self.winograd)}",
            f"-DPREFETCH_BYTES={self.prefetch.bytes_ahead}",
            f"-DPREFETCH_CACHE={self.prefetch.cache_level}",
            *(f"-m{feature}" for feature in self.x86_features),
        ]


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")
_AMD = ("__SSE4A__",)  # No other maker's CPUs have it.
_ZEN5 = (*_AMD, "__AVX512VP2INTERSECT__")

ISAS = (
    Isa("avx512-zen5", "AVX512", 16, 12, 2, _VNNI, _ZEN5, True, _FAR_INTO_L1),
    Isa("avx512-zen", "AVX512", 16, 12, 2, _VNNI, _AMD, True, _FAR_INTO_L2),
    Isa("avx512-vnni", "AVX512", 16, 12, 2, _VNNI, prefetch=_FAR_INTO_L2),
    Isa("avx512", "AVX512", 16, 12, 2, _AVX512, prefetch=_FAR_INTO_L2),
    Isa("avx2-vnni", "AVX2", 8, 6, 2, (*_AVX2, "avxvnni")),
    Isa("avx2", "AVX2", 8, 6, 2, _AVX2),
    Isa("neon", "NEON", 4, 4, 4, other_macros=("__aarch64__",)),
    Isa("portable", "PORTABLE", 4, 2, 4),
)
