import math

import pytest
import torch
from helpers import random_game

import vcc_lightning as vcc

TRIANGLE = [[1.0, 1.0], [0.0, 1.0]]
GAMES = {
    "dense": random_game(0, 3, 4),
    "tall, with zeros": random_game(2, 5, 3, zeros=0.3),
    "bottleneck": random_game(1, 4, 4, zeros=0.8),
}


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def check(function, game, fixed, **varied):
    """gradcheck on the lexicon's non-zero weights, the vectors and the `varied` settings."""
    lexicon, vectors = game
    support = torch.tensor(lexicon > 0)
    inputs = vectors | varied

    def outputs(weights, *values):
        matrix = weights.new_zeros(support.shape).masked_scatter(support, weights)
        if function is vcc.best_teacher:
            matrix = matrix.masked_fill(~support, torch.inf)
        result = function(matrix, **dict(zip(inputs, values, strict=True)), **fixed)
        # A finite difference of log 0 is NaN.
        values = [value for value in vars(result).values() if getattr(value, "requires_grad", False)]
        return tuple(value[value.isfinite()] for value in values)

    leaves = [leaf(lexicon[lexicon > 0]), *map(leaf, inputs.values())]
    assert len(outputs(*leaves)) >= 5
    assert torch.autograd.gradcheck(outputs, leaves, atol=1e-6, rtol=1e-5, fast_mode=True)


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.parametrize(
    ("fixed", "varied"),
    [
        ({}, {"delta": 0.7}),
        ({}, {"epsilon": 1.6, "delta": 0.7}),
        ({}, {"epsilon": 0.6}),
        ({"rounds": 3}, {"epsilon": 1.0}),
        ({"rounds": 2, "start": "learner"}, {"epsilon": 0.6, "delta": 30.0}),
    ],
    ids=str,
)
def test_the_limits_gradient_matches_finite_differences(name, fixed, varied):
    check(vcc.solve, GAMES[name], fixed, **varied)


@pytest.mark.parametrize("name", [pytest.param("dense", marks=pytest.mark.slow), "tall, with zeros", "bottleneck"])
def test_the_gradient_through_teacher_steps_matches_finite_differences(name):
    check(vcc.solve, GAMES[name], {}, epsilon=0.6, delta=0.7)


@pytest.mark.parametrize(("epsilon", "delta"), [(0, 0), (0.6, math.inf), (1, math.inf), (1.6, math.inf)])
def test_gradients_hold_at_the_ends_of_epsilon_and_delta(epsilon, delta):
    check(vcc.solve, GAMES["dense"], {"delta": delta, "epsilon": epsilon})


@pytest.mark.parametrize("name", GAMES)
def test_the_gradients_of_best_teacher_and_rsa_match_finite_differences(name):
    lexicon, priors = GAMES[name]
    check(vcc.best_teacher, GAMES[name], {}, epsilon=[0.2, 2.0], delta=[[0.1], [50.0]])
    check(vcc.best_teacher, GAMES[name], {"epsilon": 0})
    if name != "bottleneck":
        check(vcc.best_teacher, GAMES[name], {"delta": math.inf}, epsilon=0.5)
    vectors = {"hypothesis_prior": priors["hypothesis_prior"], "data_costs": priors["data_prior"]}
    check(vcc.rsa, (lexicon, vectors), {"depth": 2}, alpha=[0.5, 3.0])
    check(vcc.rsa, (lexicon, vectors), {"depth": 2, "prior_at": "last"}, alpha=2.0, delta=1.0)


def test_gradients_hold_under_sparse_storage():
    game = random_game(0, 70, 30, zeros=0.98)
    check(vcc.solve, game, {})
    check(vcc.best_teacher, game, {}, epsilon=0.5, delta=3.0)


@pytest.mark.parametrize(("function", "name"), [(vcc.best_teacher, "delta"), (vcc.rsa, "delta"), (vcc.rsa, "alpha")])
def test_at_zero_the_derivative_is_the_one_from_above(function, name):
    lexicon, zero = torch.tensor(GAMES["tall, with zeros"][0]), leaf(0.0)
    at_zero, above = (function(lexicon, **{name: value}).teacher[0, 0] for value in (zero, 1e-7))
    assert torch.autograd.grad(at_zero, zero)[0].item() == pytest.approx((above - at_zero).item() / 1e-7, rel=1e-5)


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("settings", [{}, {"epsilon": 2}, {"epsilon": 0.5}, {"epsilon": 0.01, "rounds": 200}], ids=str)
def test_zeros_have_the_gradient_zero_and_nothing_is_nan(settings):
    lexicon, prior = leaf([[2, 1, 0, 0], [0, 0, 0, 0], [0, 3, 1.5, 0], [0.7, 0, 4, 0]]), leaf([1, 2, 3, 4])
    result = vcc.solve(lexicon, hypothesis_prior=prior, delta=0.5, **settings)
    (result.loss + result.success + result.learner[0, 0]).backward()
    assert lexicon.grad.isfinite().all() and prior.grad.isfinite().all() and not lexicon.grad[lexicon == 0].any()


@pytest.mark.filterwarnings("ignore:the lexicon has ties")
@pytest.mark.parametrize(
    ("function", "matrix", "fixed", "name", "value", "message"),
    [
        (vcc.solve, [[2, 1], [1, 3]], {}, "epsilon", [2, 1], "epsilon at 1"),
        (vcc.solve, [[2, 1], [1, 3]], {}, "delta", math.inf, "delta at inf"),
        (vcc.solve, [[2, 1], [1, 3]], {}, "epsilon", 0, "epsilon for the hard teacher"),
        (vcc.solve, TRIANGLE, {}, "data_prior", [1, 1], "data_prior here: an entry only just vanishes"),
        (vcc.solve, [[1, 0], [0, 1]], {"delta": math.inf}, "hypothesis_prior", [1, 1], "separate pieces"),
        (vcc.solve, [[1, 1], [1, 1]], {"epsilon": 0.5}, "data_prior", [1, 2], "rests on a tie"),
        (vcc.solve, None, {"epsilon": 0.5}, "lexicon", [[1, 1], [1, 1]], "rests on a tie"),
        (vcc.best_teacher, None, {"epsilon": 0}, "cost", [[1, 0], [1, 2]], "it has a tie"),
        (vcc.best_teacher, [[0, 1], [1, 0]], {"epsilon": 1e-3, "delta": math.inf}, "data_prior", [1, 1], "pieces"),
        (vcc.rsa, TRIANGLE, {}, "alpha", math.inf, "alpha for the hard teacher"),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(function, matrix, fixed, name, value, message):
    variable = leaf(value)
    result = function(*([] if matrix is None else [matrix]), **fixed, **{name: variable})
    with pytest.raises(ValueError, match=f"no gradient with respect to.*{message}"):
        result.teacher.square().sum().backward()


def test_a_refusal_spares_the_other_inputs():
    lexicon = leaf(TRIANGLE)
    result = vcc.solve(lexicon, epsilon=leaf(1.0), data_prior=leaf([1, 1]))
    assert not torch.autograd.grad(result.success, lexicon)[0].any()


def test_second_derivatives_are_right_or_refused():
    lexicon = leaf([[2, 1], [1, 3]])
    assert torch.autograd.gradgradcheck(lambda *given: vcc.rsa(given[0], alpha=given[1]).learner, [lexicon, leaf(2.0)])
    with pytest.raises(ValueError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda weights: vcc.solve(weights).success, lexicon)


@pytest.mark.parametrize("function", [vcc.solve, lambda matrix: vcc.best_teacher(-matrix.log(), delta=math.inf)])
def test_the_graph_does_not_grow_with_the_iterations(function):
    def saved_numbers(power):
        sizes, lexicon = [], leaf(random_game(0, 8, 8)[0] ** power)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            function(lexicon)
        return sum(sizes)

    assert vcc.solve(random_game(0, 8, 8)[0] ** 250).rounds > 4 * vcc.solve(random_game(0, 8, 8)[0] ** 0.1).rounds
    assert saved_numbers(250) == saved_numbers(0.1) > 0
