"""What every kind of metric is: immutable sufficient statistics that merge."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from typing_extensions import Self, dataclass_transform

Readings = dict[str, float]

KINDS: dict[str, type["State"]] = {}


@dataclass_transform(frozen_default=True, eq_default=False)
class State:
    """The base of every kind of metric.

    A subclass names its kind and lists its fields, whose defaults make the empty state. It
    becomes a frozen dataclass, and is registered so that ranks, logs and checkpoints carry it.
    Fields hold numbers, strings, `None`, and tuples or dicts of those. They are added one by one
    unless `merge` says otherwise. Fields named in `settings` are compared instead: states that
    differ in them refuse to merge.

    >>> class Accuracy(State, kind="example.accuracy"):
    ...     right: int = 0
    ...     seen: int = 0
    ...
    ...     def read(self):
    ...         return {"value": self.right / self.seen, "seen": self.seen}
    >>> (Accuracy(1, 3) + Accuracy(0, 2)).read()
    {'value': 0.2, 'seen': 5}
    """

    kind: ClassVar[str]
    settings: ClassVar[tuple[str, ...]] = ()
    field_names: ClassVar[tuple[str, ...]]
    field_defaults: ClassVar[dict[str, Any]]
    is_built_in: ClassVar[bool]
    merges_plainly: ClassVar[bool]  # within the kind, `+` and `then` are both just `merge`
    grows: ClassVar[bool]  # it has a `count_entries` of its own
    _compared: ClassVar[tuple[str, ...]]
    _getter: ClassVar[Callable[[Any], Any]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        cls.field_names = tuple(field.name for field in fields)
        for name in cls.field_names:
            if hasattr(State, name) or name in State.__annotations__:
                raise TypeError(f"State uses the name {name!r}; give the field another")
        cls._compared = tuple(field.name for field in fields if field.compare)
        cls.field_defaults = {
            field.name: field.default
            for field in fields
            if field.default is not dataclasses.MISSING
        }
        for field in fields:  # a quick merge sets only some fields, and the class gives the rest
            if field.default_factory is not dataclasses.MISSING:
                setattr(cls, field.name, field.default_factory())
        cls._getter = (
            operator.attrgetter(*cls.field_names) if fields else staticmethod(lambda _: ())
        )
        if not hasattr(cls, "__post_init__") and len(cls.field_defaults) == len(fields) > 0:
            cls.__init__ = _quick_init(cls.field_defaults)  # type: ignore[method-assign]
        inherits = cls.__add__ is State.__add__ and cls.then is State.then
        cls.is_built_in = cls.__module__.startswith("truetally.")
        cls.grows = cls.count_entries is not State.count_entries
        cls.merges_plainly = cls.is_built_in and inherits and not cls.settings
        # `State` does the freezing. Without these two, a redundant `@dataclass` is harmless.
        del cls.__setattr__, cls.__delattr__
        kind = kind or cls.__dict__.get("kind")
        if kind is not None:
            known = KINDS.get(kind, cls)
            if known.__qualname__ != cls.__qualname__:
                raise ValueError(f"the kind {kind!r} belongs to {known}; choose another name")
            cls.kind = kind
            KINDS[kind] = cls

    def read(self) -> Readings:
        """Return the readings. `"value"` appears in a report under the metric's own name."""
        raise NotImplementedError(f"{type(self).__name__} must define read()")

    def read_timed(self, elapsed: Any) -> Readings:
        """Return further readings that need the window's clock, which is an `Elapsed`."""
        return {}

    def merge(self, other: Self) -> Self:
        """Do the work of `+`, once kinds and settings are known to agree."""
        pairs = zip(self.field_names, self.fields(), other.fields(), strict=True)
        return type(self)(
            *(a if name in self.settings else add_fields(a, b) for name, a, b in pairs)
        )

    def then(self, later: Self) -> Self:
        """Merge with the window that follows. This is `+` unless the kind is tied to time."""
        return self + later

    def empty(self) -> Self:
        """Return the state of no data, with these settings."""
        return type(self)(**{name: getattr(self, name) for name in self.settings})

    def discarded(self) -> Self | None:
        """Return what a discarded step leaves behind: its count of non-finite values, if any."""
        return None

    def count_entries(self) -> int:
        """Return the size of a state that grows with its data, so that totals copy it seldom."""
        return 0

    def fields(self) -> tuple[Any, ...]:
        """Return the fields' values in their declared order."""
        values = type(self)._getter(self)
        return (values,) if len(self.field_names) == 1 else values

    def check_mergeable(self, other: "State") -> None:
        """Raise unless `other` has this kind and these settings."""
        if type(other) is not type(self) and getattr(other, "kind", None) != self.kind:
            raise TypeError(f"cannot merge {type(self).__name__} with {type(other).__name__}")
        for name in self.settings:
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                raise ValueError(
                    f"cannot merge {self.kind} states with {name}={ours!r} and {name}={theirs!r}"
                )

    def __add__(self, other: Self) -> Self:
        """Merge the states of disjoint data, as from two ranks."""
        if self.settings or type(other) is not type(self):
            self.check_mergeable(other)
        return self.merge(other)

    def __radd__(self, zero: int) -> Self:
        """Let the built-in `sum` merge states."""
        return self if isinstance(zero, int) and zero == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, State):
            return NotImplemented
        return type(other) is type(self) and all(
            same(getattr(self, name), getattr(other, name)) for name in self._compared
        )

    def __hash__(self) -> int:
        # NaN hashes by identity and a dict not at all, so only the other scalars take part.
        values = (getattr(self, name) for name in self._compared)
        scalars = (v for v in values if isinstance(v, int | float | str) and v == v)
        return hash((type(self), *scalars))

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"a state is immutable: cannot assign to {name!r}")

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"a state is immutable: cannot delete {name!r}")


def _quick_init(defaults: dict[str, Any]) -> Any:
    """Write an `__init__` as dataclasses do, but without their call for each frozen field.

    A flush builds several states for each key, and this makes each less than half the cost.
    """
    parameters = ", ".join(f"{name}=_defaults[{name!r}]" for name in defaults)
    items = "; ".join(f"_fields[{name!r}] = {name}" for name in defaults)
    scope: dict[str, Any] = {"_defaults": defaults}
    exec(f"def __init__(_self, {parameters}): _fields = _self.__dict__; {items}", scope)
    return scope["__init__"]


def same(a: Any, b: Any) -> bool:
    """Compare plain data, with NaN equal to NaN."""
    if a == b:
        return True
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    return bool(a != a and b != b)


def add_fields(a: Any, b: Any) -> Any:
    """Add numbers, tuples by position and dicts by key."""
    if isinstance(a, dict):
        return {**a, **{key: add_fields(a[key], b[key]) if key in a else b[key] for key in b}}
    if isinstance(a, tuple | list):
        return (
            tuple(add_fields(x, y) for x, y in zip(a, b, strict=True)) if a and b else tuple(a or b)
        )
    if isinstance(a, int | float):
        return a + b
    raise TypeError(f"cannot add {a!r} and {b!r}: name the field in `settings`, or define merge()")
