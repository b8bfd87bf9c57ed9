"""What the solver's functions take, and the form in which they answer."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from helpers import l1, random_game

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings("error")
WEIGHTS = [[2, 1, 0], [1, 3, 1]]
FRAME = pd.DataFrame(WEIGHTS, index=["a", "b"], columns=["x", "y", "z"])
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")),
]


@pytest.mark.parametrize(
    "given",
    [
        np.array(WEIGHTS, np.uint8),
        np.asfortranarray(WEIGHTS, ">f8"),
        np.array(WEIGHTS, float)[::-1].copy()[::-1],
        np.broadcast_to(np.array(WEIGHTS, float), (2, 3)),
        scipy.sparse.csr_array(WEIGHTS),
        torch.tensor(WEIGHTS),
        FRAME.astype("Int64"),
    ],
)
def test_any_array_gives_the_lists_answer(given):
    assert l1(vcc.solve(given).teacher, vcc.solve(WEIGHTS).teacher) == 0


def test_results_are_plain_and_immutable_and_arguments_untouched():
    lexicon = np.array(WEIGHTS, float)
    result = vcc.solve(lexicon)
    assert (type(result.teacher), type(result.loss), type(result.rounds)) == (np.ndarray, float, int)
    assert result.converged is True and lexicon.tolist() == WEIGHTS
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.loss = 0
    with pytest.raises(ValueError, match="read-only"):
        result.teacher[0, 0] = 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(4, 3), (70, 30)])
def test_tensors_keep_their_device_and_precision(device, shape):
    weights, priors = random_game(0, *shape, zeros=0.98)
    lexicon = torch.tensor(weights, dtype=torch.float32, device=device, requires_grad=True)
    settings = {"epsilon": [0.5, 1, 2], "delta": 1} | priors
    result = vcc.solve(lexicon, **settings)
    result.success.sum().backward()
    for values in (result.teacher, result.loss, lexicon.grad, vcc.rsa(lexicon, delta=1).learner):
        assert (values.dtype, values.device) == (torch.float32, lexicon.device)
    assert l1(result.teacher_plan.detach().cpu(), vcc.solve(weights, **settings).teacher_plan) < 1e-6


def test_no_tensor_is_made_on_the_default_device():
    """Stands in for a second device: what ignored the arguments' own would land on `meta`, and fail."""
    lexicon = torch.tensor(random_game(0, 70, 30, zeros=0.98)[0], requires_grad=True)
    with torch.device("meta"):
        results = [vcc.solve(lexicon, epsilon=[0.5, 1, 2], delta=1), vcc.rsa(lexicon, delta=1)]
        results += [vcc.solve(lexicon[:3, :3] + 1, rounds=1), vcc.best_teacher(lexicon, delta=math.inf)]
        sum(result.teacher.square().sum() for result in results).backward()
    assert lexicon.grad.isfinite().all()


def test_frames_keep_labels_and_priors_are_matched_by_them():
    result = vcc.solve(FRAME, data_prior={"b": 3, "a": 1}, hypothesis_prior=pd.Series({"z": 1, "x": 2, "y": 5}))
    expected = vcc.solve(WEIGHTS, data_prior=[1, 3], hypothesis_prior=[2, 5, 1]).learner
    pd.testing.assert_frame_equal(result.learner, pd.DataFrame(expected, FRAME.index, FRAME.columns))
    batch = vcc.rsa(FRAME, alpha=[1, 4], data_costs={"b": 0, "a": 1}).teacher
    pd.testing.assert_frame_equal(batch.loc[1], vcc.rsa(FRAME, alpha=4, data_costs=[1, 0]).teacher)


@pytest.mark.parametrize(
    ("function", "matrix", "settings", "message"),
    [
        (vcc.solve, [[1, -2], [1, 1]], {}, r"lexicon\[0, 1\] must be a finite number, 0 or more; got -2"),
        (vcc.solve, [[1, 1], [math.nan, 1]], {}, r"lexicon\[1, 0\] must be .* got nan"),
        (vcc.rsa, FRAME.replace(3, math.inf), {}, r"lexicon\['b', 'y'\] must be .* got inf"),
        (vcc.solve, FRAME.reset_index(), {}, r"lexicon\[0, 'index'\] must be a number; got 'a': move a column"),
        (vcc.solve, [[1, None]], {}, r"lexicon\[0, 1\] must be a number; got None"),
        (vcc.solve, [[1j]], {}, r"lexicon\[0, 0\] must be a number"),
        (vcc.solve, [[1, 1], [1]], {}, r"lexicon is ragged: lexicon\[1\] has length 1"),
        (vcc.solve, [1, 2], {}, r"its shape is \(2,\)"),
        (vcc.solve, [[]], {}, r"its shape is \(1, 0\)"),
        (vcc.solve, "lexicon.csv", {}, "lexicon must be a number; got 'lexicon.csv'"),
        (vcc.solve, [[0, 0]], {}, "lexicon is all zeros"),
        (vcc.rsa, [[[1]], [[0]]], {}, r"lexicon\[1\] is all zeros"),
        (vcc.solve, FRAME.rename(index={"b": "a"}), {}, "lexicon has the label 'a' more than once"),
        (vcc.solve, scipy.sparse.eye_array(10**5), {"sparse": False}, "the limit for a lexicon is"),
        (vcc.solve, WEIGHTS, {"data_prior": [1, 2, 3]}, "data_prior needs 2 numbers, one for each datum; got 3"),
        (vcc.solve, FRAME, {"data_prior": [1, -1]}, r"data_prior\['b'\] must be"),
        (vcc.solve, WEIGHTS, {"hypothesis_prior": [0, 0, 0]}, "hypothesis_prior is all zeros"),
        (vcc.solve, FRAME, {"data_prior": {"a": 1, "c": 1}}, "data_prior has the unknown datum 'c'"),
        (vcc.solve, FRAME, {"data_prior": {"a": 1}}, "data_prior has no entry for the datum 'b'"),
        (vcc.solve, [[1, 0]], {"hypothesis_prior": [0, 1]}, "lexicon is zero wherever"),
        (vcc.solve, WEIGHTS, {"epsilon": [1, -1]}, r"epsilon\[1\] must be a finite number"),
        (vcc.solve, WEIGHTS, {"epsilon": math.inf}, "epsilon must be a finite number"),
        (vcc.solve, WEIGHTS, {"delta": math.nan}, "delta must be a number from 0 to inf"),
        (vcc.solve, WEIGHTS, {"epsilon": 0, "delta": 1}, "epsilon = 0 needs delta = 0"),
        (vcc.solve, WEIGHTS, {"epsilon": [1, 2], "delta": [1, 2, 3]}, r"epsilon \(2,\), delta \(3,\)"),
        (vcc.solve, WEIGHTS, {"rounds": 1.5}, "rounds must be a whole number"),
        (vcc.solve, WEIGHTS, {"start": "speaker"}, "start must be one of 'teacher', 'learner'"),
        (vcc.rsa, WEIGHTS, {"depth": -1}, "depth must be a whole number"),
        (vcc.rsa, WEIGHTS, {"prior_at": "first"}, "prior_at must be one of"),
        (vcc.rsa, WEIGHTS, {"data_costs": [0, np.inf]}, r"data_costs\[1\] must be"),
        (vcc.best_teacher, [[0, -math.inf]], {}, r"cost\[0, 1\] must be a number or \+inf"),
    ],
)
def test_a_bad_argument_is_named(function, matrix, settings, message):
    with pytest.raises(ValueError, match=message):
        function(matrix, **settings)


@pytest.mark.parametrize("frame", [FRAME, pd.DataFrame(WEIGHTS)])
def test_a_batched_result_goes_back_in_as_a_batch(frame):
    plans = vcc.rsa(frame, alpha=[1, 3]).teacher_plan
    again = vcc.solve(plans).teacher_plan
    for member in (0, 1):
        pd.testing.assert_frame_equal(again.loc[member], vcc.solve(plans.loc[member]).teacher_plan)


def test_a_list_of_frames_and_their_priors_are_aligned_by_label():
    prior = {"x": 2, "y": 1, "z": 1}
    plans = vcc.solve([FRAME, FRAME.iloc[::-1, ::-1]], hypothesis_prior=[prior, pd.Series(prior)[::-1]]).teacher_plan
    for member in (0, 1):
        pd.testing.assert_frame_equal(plans.loc[member], vcc.solve(FRAME, hypothesis_prior=prior).teacher_plan)
    with pytest.raises(ValueError, match=r"only one of lexicon\[0\] and lexicon\[1\] has the label 'c', 'b'"):
        vcc.solve([FRAME, FRAME.rename(index={"b": "c"})])
