"""`rsa` in logs at both ends, negative costs, and the listener's other posteriors."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vcc_lightning as vcc


def five_lines(logs, alpha, costs, prior, depth):
    for _ in range(depth):
        teacher = logs = (alpha * ((logs + prior.log()).log_softmax(-1) - costs[:, None])).log_softmax(-2)
    return teacher, (logs + prior.log()).log_softmax(-1)


@given(
    st.integers(0, 999), st.sampled_from([(3, 5), (6, 2)]), st.sampled_from([1, 300]), st.integers(1, 3), st.booleans()
)
def test_logs_and_their_gradients_are_those_of_plain_torch(seed, shape, scale, depth, by_context):
    generator = torch.Generator().manual_seed(seed)
    logs, costs, prior = (torch.randn(size, generator=generator).double() for size in ((2, *shape), *shape))
    inputs = [own.requires_grad_() for own in (scale * logs, torch.tensor(4.0).double(), costs, prior.exp())]
    lexicon = {"only": inputs[0]} if by_context else inputs[0]
    result = vcc.rsa(lexicon, log=True, alpha=inputs[1], data_costs=inputs[2], hypothesis_prior=inputs[3], depth=depth)
    for found, wanted in zip((result.log_teacher, result.log_learner), five_lines(*inputs, depth), strict=True):
        torch.testing.assert_close(found, wanted)
        gradients = (torch.autograd.grad(own[..., 0, 1].sum(), inputs, retain_graph=True) for own in (found, wanted))
        torch.testing.assert_close(*gradients)


def test_float32_logits_of_minus_30_keep_their_gradient():
    logs = torch.tensor([[0.0, -30], [-30, 0]], requires_grad=True)
    chosen = vcc.rsa(logs, log=True, alpha=4).log_teacher[0, 1]
    chosen.backward()
    assert chosen.item() == pytest.approx(-120) and logs.grad[0].tolist() == pytest.approx([-4, 4])


@pytest.mark.parametrize(
    "settings", [{}, {"delta": 1.0}, {"depth": 0}, {"alpha": 0.0}, {"hypothesis_prior": [1, 0, 2, 1]}]
)
def test_logs_with_zeros_give_what_the_weights_give(settings):
    weights = pd.DataFrame([[1, 2, 0, 0], [0, 1, 3, 0], [0, 0, 0, 0]], list("abc"), list("wxyz"))
    with np.errstate(divide="ignore"):
        plain, logged = vcc.rsa(weights, **settings), vcc.rsa(np.log(weights), log=True, **settings)
    for name in ("teacher", "learner", "teacher_plan", "learner_plan"):
        pd.testing.assert_frame_equal(getattr(plain, name), getattr(logged, name))
    pd.testing.assert_frame_equal(np.exp(plain.log_teacher), plain.teacher)
    assert logged.success == pytest.approx(plain.success)


def test_the_listeners_posteriors_follow_bayes_rule():
    rng = np.random.default_rng(0)
    lexicons, chances, prior = dict(enumerate(rng.random((2, 3, 4)))), rng.dirichlet(np.ones(5), 4).T, rng.random(4)
    result = vcc.rsa(lexicons, observations=chances, hypothesis_prior=prior, context_prior={0: 3}, alpha=2)
    joint = np.einsum("z,h,oh,zdo->zdoh", [3, 1], prior, chances, np.stack(list(result.teachers.values())))
    joint /= joint.sum((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(np.stack(list(result.joint_posterior.values())), joint.sum(2))
    np.testing.assert_allclose(result.observation_posterior, joint.sum((0, 3)))
    np.testing.assert_allclose(np.exp(result.log_teacher), result.teacher)
