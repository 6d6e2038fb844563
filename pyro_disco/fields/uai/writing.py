"""Write a graph as the model and evidence files of the UAI inference competitions."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.uai.numbers import logarithm_word, value_word
from pyro_disco.fields.uai.text import holds_logarithms, write_text
from pyro_disco.runtime.files import FilePath, check_writable, is_same_file
from pyro_disco.runtime.memory import check_fits

_ENTRIES_AT_ONCE = 2**14
_BYTES_PER_ENTRY = 32  # its word, and room for the buffer to grow or be compressed


def write_files(path: FilePath, evidence: FilePath | None, potentials: Potentials) -> None:
    """Both names are checked first, so that a wrong one leaves no half of a pair."""
    check_writable(path)
    if evidence is not None:
        check_writable(evidence)
        if is_same_file(path, evidence):
            raise ValueError(
                f"The evidence would overwrite the model: {path} and {evidence} are the same file. "
                "Give evidence= another name."
            )
    num_entries = int(potentials.num_labels.sum())
    for group in potentials.factors:
        num_entries += len(group.variables) * math.prod(group.tables.shape[1:])
    check_fits(_BYTES_PER_ENTRY * num_entries, f"The text of {path}", "Write a smaller graph.")
    word = logarithm_word if holds_logarithms(path) else value_word
    write_text(path, _model_text(potentials, word))
    if evidence is not None:
        observed = np.flatnonzero(potentials.fixed[0] >= 0)
        pairs = np.column_stack([observed, potentials.fixed[0, observed]])
        write_text(evidence, [_line([len(observed), *pairs.flat])])


def _model_text(potentials: Potentials, word: Callable[[float], str]) -> Iterator[str]:
    num_variables = potentials.num_variables
    yield f"MARKOV\n{num_variables}\n"
    yield _line(potentials.num_labels)
    num_factors = sum(len(group.variables) for group in potentials.factors)
    yield _line([num_variables + num_factors])
    for variable in range(num_variables):
        yield _line([1, variable])
    for group in potentials.factors:
        for scope in group.variables.numpy():
            yield _line([len(scope), *scope.tolist()])
    for table in _every_table(potentials):
        yield f"\n{table.size}"
        for start in range(0, table.size, _ENTRIES_AT_ONCE):
            energies = table.flat[start : start + _ENTRIES_AT_ONCE].tolist()
            separator = " " if start else "\n"
            yield separator + " ".join(map(word, energies))
        yield "\n"


def _every_table(potentials: Potentials) -> Iterator[np.ndarray]:
    counts = potentials.num_labels
    for energies, count in zip(potentials.unary_array[0], counts, strict=True):
        yield energies[:count]
    for group, tables in zip(potentials.factors, potentials.table_arrays, strict=True):
        for scope, table in zip(group.variables.numpy(), group.index[0].numpy(), strict=True):
            existing_labels = tuple(slice(count) for count in counts[scope])
            yield tables[table][existing_labels]


def _line(values: Iterable[object]) -> str:
    return " ".join(map(str, values)) + "\n"
