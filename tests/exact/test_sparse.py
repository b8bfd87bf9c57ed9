"""Sparse lexicons give the dense answers, on their own pattern and in their own library."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS")
MATRICES = ("teacher", "learner", "teacher_plan", "learner_plan")
CALLS = [
    (vcc.solve, {}),
    (vcc.solve, {"epsilon": 2, "delta": 1}),
    (vcc.solve, {"epsilon": 0.5}),
    (vcc.solve, {"epsilon": 0.7, "delta": 3, "rounds": 3}),
    (vcc.rsa, {"alpha": 2.5, "depth": 3}),
    (vcc.rsa, {"alpha": np.inf, "depth": 2}),
    (vcc.rsa, {"alpha": 2, "delta": 5}),
]


def lexicon(data, hypotheses, each, seed=0):
    """A CSR array with about `each` entries for a datum, and no empty line."""
    random = np.random.default_rng(seed)
    rows = np.repeat(np.arange(data), each)
    columns = random.integers(hypotheses, size=len(rows))
    columns[::each] = np.arange(data) % hypotheses
    return scipy.sparse.csr_array((random.lognormal(size=len(rows)), (rows, columns)), (data, hypotheses))


def scaled_in_a_loop(matrix, data_prior, hypothesis_prior, iterations):
    factors = np.ones(matrix.shape[0])
    for _ in range(iterations):
        factors = data_prior / (matrix @ (hypothesis_prior / (matrix.T @ factors)))
        factors /= factors.max()
    return matrix * factors[:, None] * (hypothesis_prior / (matrix.T @ factors))


@pytest.mark.parametrize(("call", "settings"), CALLS)
@pytest.mark.parametrize("seed", range(2))
def test_sparse_results_are_the_dense_ones(call, settings, seed):
    matrix = lexicon(9, 6, 2, seed)
    given = settings | {"hypothesis_prior": np.random.default_rng(seed).random(6) + 0.1}
    sparse, dense = call(matrix, sparse=True, **given), call(matrix, **given)
    for name, value in vars(dense).items():
        if name in MATRICES:
            result = getattr(sparse, name)
            assert isinstance(value, np.ndarray) and np.array_equal(result.indices, matrix.indices)
            np.testing.assert_allclose(result.toarray(), value, atol=1e-10)
        elif name.startswith("log_"):
            stored = getattr(sparse, name).tocoo()
            np.testing.assert_allclose(stored.data, value[stored.coords], atol=1e-9)
        elif name != "rounds":
            assert getattr(sparse, name) == (pytest.approx(value, abs=1e-9) if isinstance(value, float) else value)


@pytest.mark.parametrize("kind", ["csr_array", "csr_matrix", "csc_array", "csc_matrix", "coo_array", "coo_matrix"])
def test_results_have_the_lexicons_class_and_share_no_memory(kind):
    matrix = getattr(scipy.sparse, kind)(np.array([[1, 1], [0, 1]]))
    result = vcc.solve(matrix, sparse=True)
    result.teacher.eliminate_zeros()
    assert type(result.learner) is type(matrix) and result.learner.nnz == matrix.nnz == 3
    assert result.learner.toarray().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.strided])
def test_a_tensor_gives_sparse_tensors_with_the_dense_gradient(layout):
    dense = torch.tensor(lexicon(7, 5, 3).toarray(), requires_grad=True)
    gradients = []
    for given, sparse in ((dense if layout == torch.strided else dense.to_sparse(layout=layout), True), (dense, None)):
        result = vcc.solve(given, sparse=sparse)
        if sparse:
            assert result.teacher.layout == (torch.sparse_coo if layout == torch.strided else layout)
        gradients += torch.autograd.grad(result.teacher.to_dense().square().sum() + result.loss, dense)
    assert gradients[1].abs().max() > 1e-3
    torch.testing.assert_close(gradients[0].to_dense(), gradients[1], atol=1e-10, rtol=0)


def test_batches_of_settings_and_of_lexicons():
    members = np.stack([lexicon(6, 4, 2, seed).toarray() for seed in range(2)])
    expected = vcc.rsa(members, alpha=[1, 3]).learner
    stacked = vcc.rsa(torch.tensor(members).to_sparse(), alpha=[1, 3], sparse=True).learner
    np.testing.assert_allclose(stacked.to_dense(), expected, atol=1e-14)
    listed = vcc.rsa(members, alpha=[1, 3], sparse=True).learner
    np.testing.assert_allclose([member.toarray() for member in listed], expected, atol=1e-14)
    long = vcc.rsa(pd.DataFrame(members[1]), alpha=[1, 3], sparse=True).learner
    np.testing.assert_allclose(long.loc[1].unstack(fill_value=0).sort_index(axis=1), expected[1], atol=1e-14)


def test_a_long_series_keeps_its_labels_and_its_order():
    pairs = pd.MultiIndex.from_tuples([("some", "all"), ("every", "all"), ("some", "few")], names=["word", "meaning"])
    weights = pd.Series([1, 1, 1], pairs)
    learner = vcc.rsa(weights, hypothesis_prior={"few": 1, "all": 1}).learner
    assert learner.index.equals(pairs) and learner.index.names == pairs.names
    assert learner.tolist() == pytest.approx([0.25, 1, 0.75])
    assert vcc.rsa(weights, sparse=False).learner.loc["some", "few"] == pytest.approx(0.75)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_lexicon_too_large_to_be_dense_stays_sparse(as_tensor):
    matrix = lexicon(80_000, 40_000, 4)
    cells = matrix.tocoo()
    given = torch.sparse_coo_tensor(np.stack(cells.coords), cells.data, cells.shape, check_invariants=True)
    for settings in ({"epsilon": 1}, {"epsilon": 3, "delta": 1}, {"rounds": 2}):
        result = vcc.solve(given if as_tensor else matrix, **settings)
        teacher = result.teacher.values().numpy() if as_tensor else result.teacher.data
        np.testing.assert_allclose(np.bincount(cells.col, teacher), 1, atol=1e-12)
        assert result.converged or "rounds" in settings
    listener = matrix / matrix.sum(1)[:, None]
    speaker = listener.power(2) / listener.power(2).sum(0)
    learner = vcc.rsa(given if as_tensor else matrix, alpha=2).learner
    expected = (speaker / speaker.sum(1)[:, None]).tocsr().data
    np.testing.assert_allclose(learner.values() if as_tensor else learner.data, expected, rtol=1e-12)


def test_a_slowly_mixing_lexicon_is_solved_by_conjugate_gradients():
    """On a ring the plan is known, and Sinkhorn's iteration would need millions of steps."""
    size = 8_000
    ring = scipy.sparse.diags_array([1.0] * 3, offsets=[0, 1, 1 - size], shape=(size, size))
    factors = np.exp(np.random.default_rng(0).normal(size=(2, size)))
    result = vcc.solve((ring * factors[0][:, None] * factors[1]).tocsr())
    assert result.converged and np.abs(result.teacher.data - 0.5).max() < 1e-8


def test_a_bottleneck_in_a_large_lexicon_is_named_and_solved():
    # With fewer entries some vanish in the limit, which the plain loop only approaches.
    block, uniform = lexicon(8_000, 8_000, 12), np.full(8_000, 1 / 8_000)
    matrix = scipy.sparse.block_array([[block, None], [None, np.array([[1, 2, 1]])]]).tolil()
    matrix[8_000, 0] = 1
    result = vcc.solve(matrix.tocsr())
    assert result.converged and result.bottleneck.hypotheses == (8_000, 8_001, 8_002)
    # The last datum is all that three hypotheses have, so it leaves the rest of the lexicon to itself.
    parts = [8_000 * scaled_in_a_loop(block, uniform, uniform, 500), np.ones((1, 3))]
    assert abs(result.teacher_plan - scipy.sparse.block_diag(parts) / 8_003).sum() < 1e-10


@pytest.mark.parametrize("epsilon", [1.0, 2.0])
def test_the_gradient_by_conjugate_gradients_matches_a_difference(epsilon):
    matrix, random = lexicon(2_400, 1_200, 8).tocoo(), np.random.default_rng(1)
    weights, prior = torch.tensor(matrix.data, requires_grad=True), torch.ones(1_200, dtype=float, requires_grad=True)

    def success(weights, prior):
        given = torch.sparse_coo_tensor(np.stack(matrix.coords), weights, matrix.shape, check_invariants=True)
        return vcc.solve(given, epsilon=epsilon, delta=2, hypothesis_prior=prior, sparse=True).success

    success(weights, prior).backward()
    steps = [1e-5 * part.detach() * torch.tensor(random.normal(size=len(part))) for part in (weights, prior)]
    with torch.no_grad():
        change = (success(weights + steps[0], prior + steps[1]) - success(weights - steps[0], prior - steps[1])) / 2
    assert float(weights.grad @ steps[0] + prior.grad @ steps[1]) == pytest.approx(float(change), rel=1e-5)


def test_ties_and_empty_lines_are_reported_as_for_a_dense_lexicon():
    with pytest.warns(UserWarning, match="has ties"):
        vcc.solve([[1, 1], [0, 2]], epsilon=0.5, sparse=True)
    with pytest.warns(UserWarning, match="left out the datum 1"):
        assert vcc.solve([[1, 2], [0, 0], [3, 0]], sparse=True).converged


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        (scipy.sparse.csr_array([[1, 0], [-2, 1]]), {}, r"lexicon\[1, 0\] must be a finite number, 0 or more; got -2"),
        (torch.tensor([[1, torch.nan], [0, 1]]).to_sparse(), {}, r"lexicon\[0, 1\] must be a finite"),
        (pd.Series({("a", "x"): 1, ("b", "y"): np.inf}), {}, r"lexicon\['b', 'y'\] must be a finite"),
        (pd.Series([1, 2], pd.MultiIndex.from_tuples([("a", "x")] * 2)), {}, r"pair \('a', 'x'\) more than once"),
        (pd.Series([1], pd.MultiIndex.from_tuples([("a", np.nan)])), {}, "missing label"),
        (scipy.sparse.csr_array((3, 3)), {}, "all zeros"),
        (np.zeros((2, 2)), {}, "all zeros"),
        ({"only": np.eye(2)}, {}, "does not go with contexts"),
        (np.eye(2), {"sparse": "yes"}, "sparse must be True, False or None"),
        (scipy.sparse.eye_array(2), {"alpha": torch.ones((), requires_grad=True)}, "as a sparse tensor"),
    ],
)
def test_a_bad_sparse_lexicon_is_refused_by_name(given, settings, message):
    with pytest.raises(ValueError, match=message):
        vcc.rsa(given, **{"sparse": True} | settings)


def test_absent_costs_are_not_taken_as_free_in_silence():
    with pytest.raises(ValueError, match="2 absent entries could be free or forbidden"):
        vcc.best_teacher(scipy.sparse.csr_array([[1.0, 0], [0, 2]]))


def test_a_dok_array_is_a_lexicon_and_no_mapping_of_contexts():
    np.testing.assert_allclose(vcc.rsa(scipy.sparse.dok_array([[1.0, 1], [0, 1]])).learner, [[0.75, 0.25], [0, 1]])


def test_totals_are_named_in_a_table_that_is_held_sparse():
    table = pd.DataFrame([[1, 2, 0], [2, 1, 1], [0, 3, 1], [1, 1, 4]], list("abcd"), list("xyz"))
    with pytest.warns(UserWarning, match="totals"):
        vcc.solve(table.assign(All=table.sum(axis=1)), sparse=True)


@pytest.mark.parametrize("size", [1_200, 10_000])
def test_a_lexicon_that_mixes_slowly_gets_both_marginals(size):
    bands = np.random.default_rng(0).uniform(0.5, 1.5, (3, size))
    result = vcc.solve(
        scipy.sparse.diags_array([bands[0, 1:], bands[1], bands[2, 1:]], offsets=[-1, 0, 1]), sparse=True
    )
    assert result.converged and max(abs(result.teacher_plan.sum(axis) - 1 / size).sum() for axis in (0, 1)) < 1e-9
