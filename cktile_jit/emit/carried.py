"""How the library's own objects say what may differ between the paths that meet."""

from __future__ import annotations

from typing import Any, ClassVar


class Carried:
    """A frozen dataclass of the library whose `carried` fields may differ where control meets."""

    carried: ClassVar[tuple[str, ...]]

    def fields_of(self, other: Any) -> dict[str, Any] | None:
        """The fields that `other` has when it joins this, if not simply its own."""
        return None

    def __deepcopy__(self, _: Any) -> Carried:
        """It is immutable, and a copy of an instruction would be in no function."""
        return self


class Alternatives(frozenset[Any]):
    """A JIT-time set that joins by union: the arrays that a view may be of, for one."""
