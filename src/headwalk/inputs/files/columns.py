"""Which column or field of a file holds its inputs."""


def normal(name: str) -> str:
    return name.strip().strip("'").casefold()


def choose(names: list[str], column: str | None, known: tuple[str, ...]) -> int | None:
    """The place of `column`, or else of the first of the `known` names, in any case."""
    if column in names:
        return names.index(column)
    plain = [normal(name) for name in names]
    return next(
        (plain.index(name) for name in (known if column is None else [normal(column)]) if name in plain), None
    )
