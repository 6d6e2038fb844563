"""Read the model and evidence files of the UAI inference competitions."""

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN, Factors, check_energies
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT64
from pyro_disco.fields.uai.factors import Group, read_scopes, read_tables
from pyro_disco.fields.uai.tokens import Tokens
from pyro_disco.runtime.files import FilePath
from pyro_disco.runtime.memory import check_fits

MAX_UNARY_ENTRIES = 2**27
_ENTRIES_AT_ONCE = 2**16
_ROUNDING_OF_AN_ENTRY = 5.01e-4  # at three decimals
_MOST_ROUNDING_OF_A_SUM = 0.02

# Peak bytes for each unary entry, with the temporaries.
_BYTES_TO_HOLD = 9
_BYTES_TO_CLAMP = 19
_BYTES_TO_ADD_WITH_CARE = 80


def read_model(path: FilePath, check_sums: bool) -> tuple[Tensor, list[Factors], np.ndarray]:
    """Checked unaries, factors and label counts. Energy is −ln of the product of the tables."""
    tokens = Tokens(path)
    if line := tokens.line_with("#"):
        raise ValueError(
            f"{path}, line {line}: # comments come from pgmpy or pyAgrum, whose tables are "
            "ordered differently from the UAI format's, so removing them is not enough. Build the "
            "graph from that library's arrays with Factors. A UAI comment is a line that starts "
            "with c."
        )
    kind = tokens.word("the header").upper()
    if kind not in ("MARKOV", "BAYES"):
        tokens.fail("a model starts with MARKOV or BAYES. An evidence file goes in evidence=.")
    num_variables = tokens.integer("the number of variables", 1)
    counts = tokens.integers(num_variables, "the list of label counts", 1)
    if num_variables * counts.max() > MAX_UNARY_ENTRIES:
        sizes = f"{num_variables:,} variables of up to {counts.max():,} labels"
        tokens.fail(f"{sizes} pass the limit of {MAX_UNARY_ENTRIES:,}.")
    groups = read_scopes(tokens, counts)
    tables = read_tables(tokens, groups)
    tokens.finish()
    del tokens  # frees the text
    if kind == "BAYES" and check_sums:
        _check_sums(path, groups, tables)
    unary, factors = _assemble(path, counts, groups, tables)
    return unary, factors, counts


def _assemble(
    path: FilePath, counts: np.ndarray, groups: list[Group], tables: list[np.ndarray]
) -> tuple[Tensor, list[Factors]]:
    pairs = list(zip(groups, tables, strict=True))
    # Adding in place saves many copies. Huge terms are left to the graph, which checks their sums.
    size = sum(_total_size(table) for group, table in pairs if len(group.shape) < 2)
    is_modest = size <= MOST_IN_FLOAT64
    _check_unaries_fit(path, counts, _BYTES_TO_HOLD if is_modest else _BYTES_TO_ADD_WITH_CARE)
    unary = np.zeros((len(counts), counts.max()))
    constant = sum(table.sum() for group, table in pairs if not group.shape)
    if constant:
        unary[0] = constant
    for count in np.unique(counts).tolist():
        unary[counts == count, count:] = np.inf
    total = torch.from_numpy(unary)
    factors = []
    for group, table in pairs:
        variables = torch.from_numpy(group.scopes)
        energies = torch.from_numpy(table)
        if len(group.shape) == 1 and is_modest:
            total[:, : group.shape[0]].index_add_(0, variables[:, 0], energies)
        elif group.shape:
            index = torch.from_numpy(np.arange(len(table), dtype=np.int32))
            factors.append(Factors.trusted(variables, energies, index))
    check_energies("energies", total)
    return total, factors


def _total_size(energies: np.ndarray) -> float:
    return float(np.abs(energies).sum(where=energies < FORBIDDEN))


def _check_unaries_fit(path: FilePath, counts: np.ndarray, bytes_per_entry: int) -> None:
    most = int(counts.max())
    what = f"Reading {path}, for {len(counts):,} variables of up to {most:,} labels,"
    check_fits(bytes_per_entry * len(counts) * most, what, "Use a larger machine.")


def _check_sums(path: FilePath, groups: list[Group], tables: list[np.ndarray]) -> None:
    pairs = zip(groups, tables, strict=True)
    wrong = [group.numbers[_has_wrong_sum(table)] for group, table in pairs if group.shape]
    num_wrong = sum(len(numbers) for numbers in wrong)
    if num_wrong:
        raise ValueError(
            f"{path}: the BAYES table of factor {np.concatenate(wrong).min()} does not sum to 1 "
            f"over its last variable (such tables: {num_wrong:,}). The likely cause is that pgmpy "
            "has written the child first; if so, build the graph from its arrays with Factors. "
            "Pass check_sums=False to take the tables as they stand, as competition files need."
        )


def _has_wrong_sum(tables: np.ndarray) -> np.ndarray:
    num_labels = tables.shape[-1]
    tolerance = min(num_labels * _ROUNDING_OF_AN_ENTRY, _MOST_ROUNDING_OF_A_SUM)
    rows = tables.reshape(-1, num_labels)
    is_wrong = np.empty(len(rows), bool)
    step = max(_ENTRIES_AT_ONCE // num_labels, 1)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        with np.errstate(over="ignore", under="ignore"):
            sums = np.einsum("ij->i", np.exp(-rows[part]))
        is_wrong[part] = np.abs(sums - 1) > tolerance
    return np.logical_or.reduce(is_wrong.reshape(len(tables), -1), axis=1)


def read_evidence(path: FilePath, counts: np.ndarray) -> np.ndarray:
    """Each variable's observed label, or −1."""
    tokens = Tokens(path)
    has_case_count = tokens.remaining > 0 and tokens.remaining % 2 == 0  # as from 2010 to 2012
    if has_case_count:
        num_cases = tokens.integer("the number of cases")
        if num_cases != 1 or not tokens.starts_with_a_line_of_one():
            fix = "Give a count, then that many (variable, label) pairs."
            tokens.fail(f"the file is cut off, or holds several cases. {fix}")
    num_observed = tokens.integer("the number of observed variables")
    variables, labels = tokens.integers_ahead(2 * num_observed).reshape(-1, 2).T
    distinct = np.unique_all(variables)
    is_wrong = variables >= len(counts)
    is_wrong |= labels >= counts.take(variables, mode="clip")
    first_labels = labels[distinct.indices]
    is_wrong |= labels != first_labels[distinct.inverse_indices]
    num_right = int(is_wrong.argmax()) if is_wrong.any() else len(variables)
    tokens.position += 2 * num_right
    if num_right < num_observed:
        variable = tokens.integer("the list of observed variables", 0, len(counts) - 1)
        tokens.integer(f"the label of variable {variable}", 0, counts[variable] - 1)
        tokens.fail(f"variable {variable} is observed with two different labels.")
    tokens.finish()
    _check_unaries_fit(path, counts, _BYTES_TO_CLAMP)
    given = np.full(len(counts), -1)
    given[variables] = labels
    return given
