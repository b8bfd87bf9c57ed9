"""What each figure draws, against the numbers that it stands for."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.patches import Ellipse
from parts import IGNORED, ROWS, fitted, small_module

import vcc_lightning as vcc
from vcc_lightning.evaluation.code_figure import code_figure
from vcc_lightning.evaluation.crossplay import CrossplayLosses, crossplay_figure
from vcc_lightning.evaluation.heat_maps import heat_maps, plan_maps
from vcc_lightning.evaluation.message_figure import message_figure
from vcc_lightning.evaluation.perturbation import trend_figure
from vcc_lightning.evaluation.vector_figure import vector_figure

LEXICON = pd.DataFrame([[2, 1, 0], [1, 3, 1]], ["$a_", "b"], ["x", "y", "z"])


def drawn_matrices(figure):
    """By the panel's title. An exact zero is masked."""
    return {axes.get_title(): axes.images[0].get_array() for axes in figure.axes if axes.images}


@pytest.mark.filterwarnings(IGNORED)
def test_the_code_figure_draws_the_points_the_learners_gaussians_and_the_use_of_each_datum():
    module, _ = fitted(small_module(covariance="full"), max_steps=20)
    losses = {"loss": 1.0, "best_teacher_loss": 2.0, "best_gaussian_loss": 3.0}
    summary = losses | {"cc": None, "data_use": [0.5, 0.3, 0.2], "data_prior": [1 / 3] * 3}
    figure = code_figure(module.channel, ROWS.double(), ["length", "mass"], summary)
    teacher, learner, use = figure.axes
    points, belief = teacher.collections[0], module.infer([0, 1, 2])

    np.testing.assert_allclose(points.get_offsets(), ROWS, atol=1e-9)
    colours = np.array([bar.get_facecolor()[:3] for bar in use.patches])
    np.testing.assert_allclose(points.get_facecolors()[:, :3], module.teach(ROWS).probs.numpy() @ colours, atol=1e-6)
    ellipses = [patch for patch in learner.patches if isinstance(patch, Ellipse)]
    for ellipse, mean, covariance in zip(ellipses, belief.mean, belief.covariance_matrix, strict=True):
        # Every point of the outline is two standard deviations from the mean.
        outline = torch.tensor(ellipse.get_patch_transform().transform([[1, 0], [0, 1], [0.6, -0.8]])) - mean
        np.testing.assert_allclose((outline @ covariance.inverse() * outline).sum(1), 4, rtol=1e-5)
    assert [bar.get_height() for bar in use.patches] == summary["data_use"]
    assert (teacher.get_xlabel(), teacher.get_ylabel()) == ("length", "mass")
    assert figure.get_suptitle().split()[:2] == ["loss", "1.0000"]


def test_heat_maps_draw_both_agents_and_both_plans_with_their_labels():
    result = vcc.rsa(LEXICON, alpha=2)
    figure = heat_maps(result, {"alpha": 2.0})
    expected = (result.teacher, result.learner, result.teacher_plan, result.learner_plan)
    for drawn, matrix in zip(drawn_matrices(figure).values(), expected, strict=True):
        np.testing.assert_array_equal(drawn.filled(0), matrix)
        np.testing.assert_array_equal(drawn.mask, LEXICON == 0)
    labels = figure.axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["$a_", "b"] and not labels[0].get_parse_math()


def test_each_trained_plan_is_drawn_beside_the_exact_one():
    plans = [LEXICON / divisor for divisor in (10, 20, 30, 40)]
    drawn = drawn_matrices(plan_maps(plans[:2], plans[2:], ""))
    assert {title: round(float(3 / matrix.max())) for title, matrix in drawn.items()} == {
        "Teacher's plan, network": 10,
        "Learner's plan, network": 20,
        "Teacher's plan, exact alternation": 30,
        "Learner's plan, exact alternation": 40,
    }


def test_the_perturbation_figure_draws_the_means_the_deviations_and_the_line():
    trend = {"noise_scale": [0.1, 0.2], "mean": [1.0, 3.0], "std": [0.5, 0.25], "slope": 20.0, "intercept": -0.5}
    (axes,) = trend_figure({"exact": trend}, "alternating").axes
    means, _, (bars,) = axes.containers[0]
    assert means.get_xydata().tolist() == [[0.1, 1], [0.2, 3]]
    assert [bar[:, 1].tolist() for bar in bars.get_segments()] == [[0.5, 1.5], [2.75, 3.25]]
    assert axes.lines[0].get_ydata().tolist() == [1.5, 3.5]


def test_crossplay_writes_the_losses_and_colours_their_excess_over_self_play():
    losses = CrossplayLosses(np.array([[1.0, 7], [5, 2]]), np.array([[1.0, 1.5], [2.25, 2]]), np.zeros((2, 2, 3)))
    figure = crossplay_figure(losses, ["a", "b"], "3 rows")
    assert [matrix.tolist() for matrix in drawn_matrices(figure).values()] == [[[0, 6], [3, 0]], [[0, 0.5], [0.25, 0]]]
    assert [text.get_text() for text in figure.axes[1].texts] == ["1.000", "1.500", "2.250", "2.000"]


def test_the_vector_figure_draws_the_teachers_data_and_each_dimensions_rate(clusters):
    agents = {"teacher": {"depth": 1}, "learner": {"depth": 1}}
    run = vcc.fit(table=clusters, model={"data_dimension": 2, **agents}, trainer={"max_steps": 20})
    rows = torch.tensor(clusters[["x", "y"]].to_numpy())
    module = vcc.CommunicationModule.load_from_checkpoint(run.folder)
    recovered, _, data, rates = vector_figure(module.channel, rows, ["$x", "y"], run.summary).axes
    np.testing.assert_allclose(recovered.collections[0].get_offsets(), rows)
    choice = run.teach(rows)
    noise = (torch.tensor(data.collections[0].get_offsets().data) - choice.mean) / choice.stddev
    assert noise.std() == pytest.approx(1, abs=0.1) and not recovered.xaxis.label.get_parse_math()
    wanted = torch.distributions.kl_divergence(choice.base_dist, torch.distributions.Normal(0, 1)).mean(0)
    np.testing.assert_allclose([bar.get_height() for bar in rates.patches], wanted, atol=0.1)


def test_the_message_figure_shows_which_position_tells_about_which_attribute():
    rows = torch.cartesian_prod(torch.arange(2), torch.arange(2)).double()
    model = {"vocabulary_size": 2, "message_length": 2, "teacher": {"depth": 1}}
    run = vcc.fit("attributes", table=rows.numpy(), model=model, trainer={"max_steps": 1})
    module = vcc.CommunicationModule.load_from_checkpoint(run.folder)
    # Position 0 names the second attribute, and position 1 is a coin.
    module.teacher.network[0].weight.data = 30 * torch.eye(4)[[2, 3, 0, 0]]
    module.teacher.network[0].bias.data.zero_()
    positions, symbols, *_ = message_figure(module.channel, rows, ["$a", "b"], run.attribute_values, run.summary).axes
    np.testing.assert_allclose(positions.images[0].get_array(), [[0, 0], [np.log(2), 0]], atol=1e-3)
    np.testing.assert_allclose(symbols.images[0].get_array()[2:, :2], np.eye(2), atol=1e-3)
    assert not positions.get_yticklabels()[0].get_parse_math()
