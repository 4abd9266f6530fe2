"""What a search found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

#: Values of JIT-time parameters, by name.
Config: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    """One configuration: dropped, timed on a GPU, or else modelled."""

    config: Config
    #: Why it was dropped, or None.
    dropped: str | None = None
    #: The median.
    seconds: float | None = None
    #: In the `Tuning`'s `cost_unit`: the whole launch's modelled cycles, or for PTX, a count.
    cost: float | None = None
    vgprs: int | None = None
    lds_bytes: int | None = None
    waves_per_simd: float | None = None

    def __str__(self) -> str:
        if self.dropped:
            return f"{'dropped':>12}  {describe_config(self.config)}: {self.dropped}"
        score = f"{self.cost:,.1f}" if self.seconds is None else f"{1e6 * self.seconds:.1f} us"
        registers = f"{self.vgprs} VGPRs, " * (self.vgprs is not None)
        return (
            f"{score:>12}  {describe_config(self.config)}  ({registers}{self.lds_bytes:,} bytes "
            f"of LDS, {self.waves_per_simd:g} wave{'s' * (self.waves_per_simd != 1)} per SIMD)"
        )


@dataclass(frozen=True, repr=False)
class Tuning:
    """Every configuration of a search, the best first and the dropped ones last."""

    kernel: str
    #: The card's name and architecture, or the target alone where nothing was timed.
    hardware: str
    trials: tuple[Trial, ...]
    #: None where the configurations were timed.
    cost_unit: str | None
    #: Whether it was read from disk.
    remembered: bool

    @property
    def best(self) -> dict[str, Any]:
        """The winning JIT-time values."""
        return dict(self.trials[0].config)

    @property
    def timed(self) -> bool:
        return self.cost_unit is None

    def __repr__(self) -> str:
        method = "timed" if self.timed else f"nothing was timed; ranked by {self.cost_unit}"
        title = f"{self.kernel} for {self.hardware}: {method}{' (remembered)' * self.remembered}"
        return "\n".join([title, *map(str, self.trials)])


def describe_config(config: Config) -> str:
    def spelled(value: Any) -> str:
        plain = value.item() if isinstance(value, np.generic) else value
        return getattr(plain, "__name__", repr(plain))

    return ", ".join(f"{name}={spelled(v)}" for name, v in config.items()) or "the defaults"
