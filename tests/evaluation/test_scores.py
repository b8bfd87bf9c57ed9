import pytest

from vcc_lightning.evaluation.symbols import score_notes

GOOD = {
    "loss": 4.0,
    "cc": 0.1,
    "best_teacher_loss": 4.0,
    "best_gaussian_loss": 4.0,
    "mutual_information": 0.5,
    "best_gaussian_mutual_information": 0.5,
    "data_use": [0.5, 0.5],
    "data_on_floor": [],
    "references_converged": True,
    "scored_on": "fresh points",
    "scored_points": 100_000,
}


def test_a_good_run_gets_one_note():
    (note,) = score_notes(GOOD, delta=0)
    assert "price of these settings" in note


@pytest.mark.parametrize(
    ("change", "delta", "words"),
    [
        ({"loss": 4.3}, 0, "The teacher is 0.300 nats short of the best response to its learner: its network"),
        ({"loss": 4.05}, 10_000, "sampling error alone adds about 0.050"),
        ({"best_gaussian_loss": 3.9}, 0, "The learner is 0.100 nats short"),
        ({"best_gaussian_loss": 4.1}, 0, "0.100 nats better than any"),
        ({"mutual_information": 0, "best_gaussian_loss": 3.6}, 0, "does better by speaking"),
        ({"loss": 4.3, "scored_on": "held-out rows", "scored_points": 30}, 0, "On 30 held-out rows, chance"),
    ],
)
def test_a_gap_is_named_and_not_called_the_price(change, delta, words):
    text = " ".join(score_notes(GOOD | change, delta=delta))
    assert words in text and "price" not in text


def test_an_unconverged_reference_is_named():
    assert "had not converged" in score_notes(GOOD | {"references_converged": False}, delta=0)[-1]
