"""How a result's model read its tables, so that a model with it as the prior reads them alike.

A parameter stands for a column or a category by its place, and later rows may order those
otherwise, or lack some.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tfbayes.data.encoder import TargetReader
from tfbayes.data.reader import Reader
from tfbayes.data.table import TableSchema


@dataclass(frozen=True)
class Encodings:
    """The tables in `x` by their readers' names, and the reader of each part of `y`."""

    tables: dict[str, TableSchema] = field(default_factory=dict)
    targets: tuple[TargetReader, ...] = ()

    @classmethod
    def of(cls, x_reader: Reader, *targets: TargetReader) -> "Encodings":
        return cls(dict(_tables(x_reader)), targets)

    def for_x(self, reader: Reader) -> Reader:
        if reader.table is not None:
            earlier = self.tables.get(reader.name)
            return _as_before(reader, earlier) if earlier else reader
        if isinstance(reader.spec, dict):
            return replace(reader, spec={k: self.for_x(v) for k, v in reader.spec.items()})
        if isinstance(reader.spec, tuple):
            return replace(reader, spec=tuple(map(self.for_x, reader.spec)))
        return reader

    def for_y(self, reader: TargetReader, place: int = 0) -> TargetReader:
        """Other columns or classes than the earlier ones are another response, and are left so."""
        if place >= len(self.targets):
            return reader
        earlier = self.targets[place]
        if reader.labels and earlier.labels and {*(reader.classes or ())} <= {*earlier.classes}:  # type: ignore[misc]
            return replace(reader, labels=_as_before(reader.labels, earlier.labels.table))  # type: ignore[arg-type]
        return (
            replace(reader, names=earlier.names) if {*reader.names} == {*earlier.names} else reader
        )

    def applied(self, model: Any) -> Any:
        """A written model, with both of its readers as before."""
        x_reader, y_reader = self.for_x(model.x_reader), self.for_y(model.y_reader)
        return replace(model, x_reader=x_reader, y_reader=y_reader)


def _tables(reader: Reader) -> Iterator[tuple[str, TableSchema]]:
    if reader.table is not None:
        yield reader.name, reader.table
    elif isinstance(reader.spec, dict | tuple):
        for part in reader.spec.values() if isinstance(reader.spec, dict) else reader.spec:
            yield from _tables(part)


def _as_before(reader: Reader, earlier: TableSchema) -> Reader:
    """Earlier categories keep their codes, and the same columns their order."""
    assert reader.table
    own, before = reader.table.levels, earlier.levels
    if not isinstance(reader.spec, dict) and len(before) == 1:  # A Series, whatever its name.
        before = dict(zip(own, before.values(), strict=True))
    levels = {name: own[name] for name in (before if before.keys() == own.keys() else own)}
    for name, new in levels.items():
        if new and (old := before.get(name)):
            levels[name] = list(dict.fromkeys([*old, *new]))
    return replace(reader, table=TableSchema(levels))
