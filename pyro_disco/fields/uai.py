"""The model and evidence files of the UAI inference competitions."""

import gzip
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from os import PathLike
from pathlib import Path

import numpy as np

from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.uai_tokens import Tokens
from pyro_disco.files import write_atomically

MAX_UNARY_ENTRIES = 2**27
_MAX_ARITY = 32
_WIDE_RANGE = Context(prec=17, Emax=MAX_EMAX, Emin=MIN_EMIN)


def read_model(path: str | PathLike[str]) -> tuple[np.ndarray, list[Factors], list[int]]:
    """The unaries, the factors and each variable's label count. Energy is −ln of the product of the tables."""
    tokens = Tokens(path)
    if tokens.words(1, "the header")[0].upper() not in ("MARKOV", "BAYES"):
        tokens.fail("a model starts with MARKOV or BAYES. An evidence file goes in evidence=.")
    counts = tokens.integers(tokens.integer("the number of variables", 1), "the list of label counts", 1)
    if len(counts) * max(counts) > MAX_UNARY_ENTRIES:
        tokens.fail(
            f"{len(counts):,} variables of up to {max(counts):,} labels pass the limit of {MAX_UNARY_ENTRIES:,}."
        )
    scopes = [_read_scope(tokens, number, len(counts)) for number in range(tokens.integer("the number of factors"))]
    by_shape, constant = defaultdict(list), 0.0
    for number, scope in enumerate(scopes):
        shape, what = tuple(counts[v] for v in scope), f"the table of factor {number}"
        if (size := tokens.integer(what)) != math.prod(shape):
            tokens.fail(
                f"{what} declares {size} entries, but its variables' label counts {shape} make {math.prod(shape)}."
            )
        energies = tokens.energies(size, what)
        if scope:
            by_shape[shape].append((scope, energies))
        else:
            constant += energies[0]
    tokens.finish()
    unary = np.zeros((len(counts), max(counts)))
    unary[0] = constant
    factors = [
        Factors([scope for scope, _ in group], energies=np.reshape([table for _, table in group], (-1, *shape)))
        for shape, group in by_shape.items()
    ]
    return unary, factors, counts


def _read_scope(tokens: Tokens, number: int, num_variables: int) -> list[int]:
    what = f"the scope of factor {number}"
    scope = tokens.integers(tokens.integer(what, 0, _MAX_ARITY), what, 0, num_variables - 1)
    if len(set(scope)) < len(scope):
        tokens.fail(f"{what} lists a variable twice.")
    return scope


def read_evidence(path: str | PathLike[str], counts: list[int]) -> np.ndarray:
    """Each variable's observed label, or −1."""
    tokens, given = Tokens(path), np.full(len(counts), -1)
    has_case_count = tokens.remaining > 0 and tokens.remaining % 2 == 0  # as in the files of 2010 to 2012
    if has_case_count and (tokens.integer("the number of cases") != 1 or not tokens.starts_with_a_line_of_one()):
        tokens.fail(
            "the file is cut off, or holds several cases. Give a count, then that many (variable, label) pairs."
        )
    for _ in range(tokens.integer("the number of observed variables")):
        variable = tokens.integer("the list of observed variables", 0, len(counts) - 1)
        label = tokens.integer(f"the label of variable {variable}", 0, counts[variable] - 1)
        if given[variable] not in (-1, label):
            tokens.fail(f"variable {variable} is observed with two different labels.")
        given[variable] = label
    tokens.finish()
    return given


def write_model(path: str | PathLike[str], potentials: Potentials) -> None:
    scopes, tables = zip(*_every_factor(potentials), strict=True)
    lines = ["MARKOV", str(potentials.num_variables), _spaced(potentials.num_labels), str(len(scopes))]
    lines += [_spaced([len(scope), *scope]) for scope in scopes]
    lines += [f"\n{table.size}\n{_spaced(map(_table_value, table.ravel().tolist()))}" for table in tables]
    _write(path, lines)


def write_evidence(path: str | PathLike[str], potentials: Potentials) -> None:
    observed = np.flatnonzero(potentials.fixed[0] >= 0)
    _write(path, [_spaced([len(observed), *np.column_stack([observed, potentials.fixed[0, observed]]).flat])])


def _every_factor(potentials: Potentials) -> Iterator[tuple[list[int], np.ndarray]]:
    counts = potentials.num_labels
    for v, energies in enumerate(potentials.unary_array[0]):
        yield [v], energies[: counts[v]]
    for group, tables in zip(potentials.factors, potentials.table_arrays, strict=True):
        for scope, table in zip(group.variables.tolist(), group.index[0].tolist(), strict=True):
            yield scope, tables[table][tuple(slice(counts[v]) for v in scope)]


def _table_value(energy: float) -> str:
    if energy >= FORBIDDEN:
        return "0"
    return repr(math.exp(-energy)) if abs(energy) < 700 else str(_WIDE_RANGE.exp(Decimal(-energy)))


def _spaced(values: Iterable[object]) -> str:
    return " ".join(map(str, values))


def _write(path: str | PathLike[str], lines: list[str]) -> None:
    data = "\n".join([*lines, ""]).encode()
    write_atomically(path, gzip.compress(data, mtime=0) if Path(path).suffix == ".gz" else data)
