import math

import numpy as np
import ot
import pytest
from helpers import l1, plain_alternation, random_game
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr
from scipy.stats import entropy

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings("error")
games = st.builds(random_game, st.integers(0, 10**6), st.integers(1, 7), st.integers(1, 7), st.sampled_from([0, 0.6]))
epsilons, deltas = st.sampled_from([0.3, 0.7, 1, 1.3, 4]), st.sampled_from([0, 0.5, 20])
starts = st.sampled_from(["teacher", "learner"])


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 30), st.sampled_from([0, 3, math.inf]))
def test_cooperative_inference_is_sinkhorn_scaling(seed, data, hypotheses, delta):
    lexicon, priors = random_game(seed, data, hypotheses)
    peer = ot.sinkhorn(*priors.values(), -np.log(lexicon), 1, stopThr=1e-14)
    result = vcc.solve(lexicon, delta=delta, **priors)
    assert l1(result.teacher_plan, peer) < 1e-11 and l1(result.learner_plan, peer) < 1e-11
    assert result.converged and result.bottleneck is None and abs(result.cc) < 1e-12


@given(games, epsilons, st.sampled_from([0, 0.5]), st.integers(1, 4))
def test_rounds_follow_the_formulas(game, epsilon, delta, rounds):
    lexicon, priors = game
    result = vcc.solve(lexicon, epsilon=epsilon, delta=delta, rounds=rounds, **priors)
    teacher_plan, learner_plan = plain_alternation(lexicon, rounds, **priors, epsilon=epsilon, delta=delta)
    assert l1(result.teacher_plan, teacher_plan) < 1e-11 and l1(result.learner_plan, learner_plan) < 1e-11
    assert result.rounds == rounds


@pytest.mark.parametrize(("epsilon", "delta"), [(0.6, 0), (0.6, 0.5), (1, 0), (1, 0.5), (1.4, 0), (1.4, 0.5)])
def test_the_limit_is_where_the_plain_rounds_go(epsilon, delta):
    lexicon, priors = random_game(3, 6, 5, zeros=0.6)
    result = vcc.solve(lexicon, epsilon=epsilon, delta=delta, **priors)
    teacher_plan, learner_plan = plain_alternation(
        lexicon, 300 if delta else 3_000, **priors, epsilon=epsilon, delta=delta
    )
    assert l1(result.teacher_plan, teacher_plan) < 1e-9 and l1(result.learner_plan, learner_plan) < 1e-9


@given(games, epsilons, deltas, starts)
def test_the_limit_meets_the_optimality_equations_and_keeps_zeros(game, epsilon, delta, start):
    lexicon, priors = game
    mu = priors["data_prior"][:, None]
    result = vcc.solve(lexicon, epsilon=epsilon, delta=delta, start=start, **priors)
    use = result.teacher_plan.sum(1, keepdims=True)
    teacher = mu * (mu / use) ** (delta / epsilon) * result.learner ** (1 / epsilon)
    assert l1(result.learner, result.teacher_plan / use) < 1e-12
    assert l1(result.teacher, teacher / teacher.sum(0)) < 1e-9
    assert result.converged and not result.teacher[lexicon == 0].any() and not result.learner[lexicon == 0].any()


@given(games, epsilons, deltas, st.sampled_from([0, 2, None]))
def test_the_metrics_follow_their_definitions(game, epsilon, delta, rounds):
    lexicon, priors = game
    result = vcc.solve(lexicon, epsilon=epsilon, delta=delta, rounds=rounds, **priors)
    plan, (mu, nu) = result.teacher_plan, priors.values()
    rate, marginal_kl = rel_entr(plan, np.outer(mu, nu)).sum(), rel_entr(plan.sum(1), mu).sum()
    # An entry that underflows in the learner alone would make this sum infinite.
    cc = rel_entr(plan * (plan > 1e-100), result.learner_plan).sum() + (epsilon - 1) * rate + delta * marginal_kl
    expected = {
        "cc": cc,
        "loss": cc + entropy(nu),
        "rate": rate,
        "marginal_kl": marginal_kl,
        "mutual_information": rel_entr(plan, np.outer(plan.sum(1), nu)).sum(),
        "plan_gap": l1(plan, result.learner_plan),
        "success": (plan * result.learner).sum(),
    }
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, abs=1e-11)


@given(games, st.sampled_from([0, 0.5, 1, 2]), deltas, st.randoms())
def test_relabelling_commutes(game, epsilon, delta, random):
    lexicon, priors = game
    rows, columns = (random.sample(range(side), side) for side in lexicon.shape)
    settings = {"epsilon": epsilon, "delta": delta if epsilon else 0}
    moved = {"data_prior": priors["data_prior"][rows], "hypothesis_prior": priors["hypothesis_prior"][columns]}
    first, second = vcc.solve(lexicon, **settings, **priors), vcc.solve(lexicon[rows][:, columns], **settings, **moved)
    assert l1(first.teacher[rows][:, columns], second.teacher) < 1e-9
    assert l1(first.learner[rows][:, columns], second.learner) < 1e-9


@given(games, st.sampled_from([0, 0.3, 1, 2]), deltas, starts)
def test_the_loss_never_rises(game, epsilon, delta, start):
    settings = {"epsilon": epsilon, "delta": delta if epsilon else 0, "start": start} | game[1]
    losses = [vcc.solve(game[0], rounds=rounds, **settings).loss for rounds in (0, 1, 2, 3, None)]
    assert (np.diff(losses) < 1e-11).all()


@pytest.mark.parametrize("rounds", [2, None])
def test_a_batch_equals_its_members(rounds):
    members = [random_game(seed, 5, 4, zeros) for seed, zeros in enumerate([0, 0.5, 0.8])]
    lexicons = np.stack([lexicon for lexicon, _ in members])
    priors = {key: np.stack([each[key] for _, each in members]) for key in members[0][1]}
    epsilon, delta = np.array([[0, 0.5, 0.5, 1, 1, 2, 2], [0, 0, 1, 0, 1e15, 0, 3]])[..., None]
    batch = vcc.solve(lexicons, epsilon=epsilon, delta=delta, rounds=rounds, **priors)
    assert batch.teacher.shape == (7, 3, 5, 4)
    for row, column in np.ndindex(7, 3):
        lexicon, own = members[column]
        alone = vcc.solve(lexicon, epsilon=epsilon[row, 0], delta=delta[row, 0], rounds=rounds, **own)
        assert l1(batch.teacher[row, column], alone.teacher) + l1(batch.learner[row, column], alone.learner) < 1e-11
        assert batch.loss[row, column] == pytest.approx(alone.loss, rel=1e-11)
        assert (batch.converged[row, column], str(batch.bottleneck[row, column])) == (
            alone.converged,
            str(alone.bottleneck),
        )


@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
def test_sparse_storage_changes_nothing(shape):
    lexicon, priors = random_game(0, *shape, zeros=0.97)
    settings = {"epsilon": [0, 0.4, 1, 1.5], "delta": [0, 1, 0, 50]} | priors
    sparse = vcc.solve(lexicon, **settings)
    # A batch has one layout, so a member without zeros makes it dense.
    lexicons = np.stack([lexicon] * 4 + [random_game(1, *shape)[0]])
    whole = vcc.solve(lexicons, **priors, epsilon=[*settings["epsilon"], 1], delta=[*settings["delta"], 0])
    assert l1(sparse.teacher, whole.teacher[:4]) + l1(sparse.learner, whole.learner[:4]) < 1e-9


def test_the_learners_start_is_the_mirror_image():
    lexicon, priors = random_game(0, 4, 6, zeros=0.3)
    mu, nu = priors.values()
    mirrored = vcc.solve(lexicon.T, data_prior=nu, hypothesis_prior=mu, rounds=2)
    # At ε = 1 the two steps are the same operation, on rows or on columns.
    assert l1(vcc.solve(lexicon, rounds=2, start="learner", **priors).learner, mirrored.teacher.T) < 1e-14


def test_above_one_the_limit_is_silence():
    lexicon, priors = random_game(0, 4, 6)
    result = vcc.solve(lexicon, epsilon=[1 + 1e-9, 1.1, 50], **priors)
    assert np.abs(result.teacher_plan - np.outer(*priors.values())).max() < 1e-15


def test_a_small_step_is_not_convergence():
    assert vcc.solve([[2, 1], [1, 3]], rounds=60).converged
    assert not vcc.solve([[2, 1], [1, 3]], rounds=3).converged
    assert not vcc.solve([[2, 1], [1, 3]], rounds=60, epsilon=1 + 1e-12).converged
    # The faint entries must carry a tenth of the plan, and have only begun to grow.
    faint = {"lexicon": [[1, 1e-40], [3e-40, 1]], "hypothesis_prior": [0.6, 0.4]}
    assert not vcc.solve(**faint, rounds=5).converged
    assert l1(vcc.solve(**faint).teacher_plan, [[0.5, 0], [0.1, 0.4]]) < 1e-13
    assert vcc.solve([[1, 1e-20], [3e-20, 1]], hypothesis_prior=[0.9, 0.1], epsilon=0.98).teacher_plan[1, 0] > 0.3


@pytest.mark.parametrize("scale", [1e-315, 1e300])
def test_the_weights_scale_is_irrelevant(scale):
    lexicon = np.array([[2.0, 1], [1, 3]])
    result = vcc.solve(lexicon * scale, data_prior=[scale, scale])
    assert result.teacher[0, 0] == pytest.approx(6**0.5 / (1 + 6**0.5), abs=1e-8)


@pytest.mark.parametrize("lexicon", [[[1, 1, 0], [0, 1, 1], [1, 0, 1]], np.outer([1, 2, 5], [1, 3, 7])])
def test_ties_below_one_warn(lexicon):
    with pytest.warns(UserWarning, match="has ties"):
        vcc.solve(lexicon, epsilon=0.5)
    assert vcc.solve(lexicon, epsilon=0.5, rounds=3).rounds == 3


def test_an_unconverged_limit_warns_at_the_callers_line():
    with pytest.warns(UserWarning) as caught:
        assert not vcc.solve([[2, 1], [0.5, 3]], epsilon=1e-30, delta=100, data_prior=[0.7, 0.3]).converged
    assert "the limit did not converge" in str(caught[0].message) and caught[0].filename == __file__


def test_the_hard_teacher_leaves_an_unused_datum_its_meaning():
    result = vcc.solve([[1, 0], [0, 1], [1, 3]], epsilon=0)
    assert result.teacher.tolist() == [[1, 0], [0, 1], [0, 0]]
    assert result.learner[2] == pytest.approx([0.4, 0.6]) and result.success == 1


@pytest.mark.parametrize("seed", range(5))
def test_just_below_one_the_limit_is_the_best_assignment(seed):
    lexicon, _ = random_game(seed, 3, 3)
    result = vcc.solve(lexicon, epsilon=0.99999)
    wanted = ot.emd(*np.full((2, 3), 1 / 3), -np.log(lexicon))
    assert result.converged and l1(result.teacher_plan, wanted) < 1e-9
