"""`rsa` over contexts, against enumerated answers and plain loops."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from contexts import plain_contexts, random_contexts
from helpers import cases
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vcc_lightning as vcc

OPTIONS = {"prior": "context_prior", "question": "question", "informativity": "informativity", "utility": "utility"}
SOME = pd.DataFrame([[1.0, 1], [0, 1]], ["some", "all"], ["part", "whole"])
STRICT = pd.DataFrame(np.eye(2), *SOME.axes)


@pytest.mark.parametrize("case", cases("contexts")["cases"], ids=lambda case: case["name"])
def test_the_textbook_models_match_their_enumeration(case):
    by_context = {
        argument: {name: own[key] for name, own in case["contexts"].items() if key in own}
        for key, argument in {"lexicon": "lexicon", **OPTIONS}.items()
    }
    result = vcc.rsa(
        **by_context, **{name: case[name] for name in ("alpha", "depth", "hypothesis_prior", "data_costs")}
    )
    assert_allclose(result.learner, case["learner"], atol=1e-11, rtol=0)
    assert_allclose(result.context_posterior, case["context_posterior"], atol=1e-11, rtol=0)


@given(st.integers(0, 999), st.integers(1, 4), st.floats(0.1, 4), st.integers(1, 4))
def test_every_option_at_once_matches_plain_loops(seed, contexts, alpha, depth):
    arguments = random_contexts(seed, contexts)
    result, (speakers, joint) = (model(**arguments, alpha=alpha, depth=depth) for model in (vcc.rsa, plain_contexts))
    assert_allclose(list(result.teachers.values()), speakers, atol=1e-10)
    assert_allclose(result.learner, joint.sum(0), atol=1e-10)
    assert_allclose(result.context_posterior, joint.sum(2).T, atol=1e-10)


@pytest.mark.parametrize(
    "settings", [{"alpha": 3}, {"alpha": np.inf}, {"delta": 2}, {"prior_at": "last"}, {"depth": 0}]
)
@pytest.mark.parametrize("copies", [1, 3])
def test_contexts_that_agree_are_plain_rsa(settings, copies):
    arguments = random_contexts(1)
    lexicon = arguments["lexicon"]["z0"]
    settings = {"depth": 3, **settings, **{name: arguments[name] for name in ("hypothesis_prior", "data_costs")}}
    plain, over = vcc.rsa(lexicon, **settings), vcc.rsa(dict.fromkeys(range(copies), lexicon), **settings)
    for name in ("teacher", "learner", "teacher_plan", "learner_plan", "success"):
        assert_allclose(getattr(over, name), getattr(plain, name), atol=1e-12)
    assert_allclose(over.context_posterior, 1 / copies)


def test_a_batch_is_its_members():
    arguments = random_contexts(2)
    batch = vcc.rsa(**arguments | {"informativity": {"z1": [[0.5], [2]]}}, alpha=[1, 2, 300], depth=2)
    alone = vcc.rsa(**arguments | {"informativity": {"z1": 2}}, alpha=300, depth=2)
    assert batch.context_posterior.shape == (2, 3, 4, 3)
    assert_allclose(batch.learner[1, 2], alone.learner, atol=1e-12)
    assert_allclose(alone.learner.sum(1), 1)


def test_frames_are_matched_by_label():
    utility = pd.DataFrame([[0, 1], [2, 0]], *SOME.axes)
    tidy = vcc.rsa({"plain": SOME, "strict": STRICT}, utility={"strict": utility}, question={"plain": ["a", "a"]})
    shuffled = vcc.rsa(
        {"plain": SOME, "strict": STRICT.iloc[::-1]},
        utility={"strict": utility.iloc[:, ::-1]},
        question={"plain": {"whole": "a", "part": "a"}},
    )
    pd.testing.assert_frame_equal(tidy.learner, shuffled.learner)
    assert list(map(list, tidy.context_posterior.axes)) == [["some", "all"], ["plain", "strict"]]
    assert tidy.teachers["strict"].loc["all", "whole"] == 1


def test_gradients_match_finite_differences():
    arguments = random_contexts(3)

    def listener(alpha, weights, prior, informativity, utility):
        lexicon = arguments["lexicon"] | {"z0": weights * torch.from_numpy(arguments["lexicon"]["z0"])}
        own = {"context_prior": {"z1": prior}, "informativity": {"z2": informativity}, "utility": {"z0": utility}}
        result = vcc.rsa(**arguments | own | {"lexicon": lexicon}, alpha=alpha, depth=2)
        return result.learner, result.teacher, result.context_posterior

    inputs = [torch.full(shape, 0.7, dtype=torch.float64, requires_grad=True) for shape in ((), (4, 5), (), (), (4, 5))]
    assert torch.autograd.gradcheck(listener, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lexicon": {"a": SOME, "b": STRICT.rename(index={"all": "every"})}}, "only one of .* has the label 'every'"),
        ({"lexicon": {"a": np.ones((2, 2)), "b": np.ones((3, 2))}}, r"lexicon\['b'\] is 3 × 2"),
        ({"lexicon": {"a": np.ones((2, 2)), "b": -np.ones((2, 2))}}, r"lexicon\['b'\]\[0, 0\] must be"),
        ({"lexicon": {"a": SOME, "b": 0 * SOME}}, r"lexicon\['b'\] is all zeros"),
        ({"lexicon": {}}, "needs a context"),
        ({"context_prior": {"c": 1}}, "unknown context 'c'; the contexts are 'a', 'b'"),
        ({"context_prior": {"a": 0, "b": 0}}, "context_prior is all zeros"),
        ({"question": {"a": [1, 2, 3]}}, r"question\['a'\] needs 2 labels"),
        ({"informativity": [1, 2]}, "must be a mapping by context"),
        ({"utility": {"b": [[0, np.nan], [0, 0]]}}, r"utility\['b'\]\[0, 1\] must be a finite"),
        ({"lexicon": SOME, "question": {"a": [1, 1]}}, "so lexicon must be too"),
    ],
)
def test_bad_contexts_are_refused_by_name(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.rsa(**{"lexicon": {"a": SOME, "b": STRICT}} | arguments)


def test_several_files_and_one_long_table_give_the_functions_answer(vcc_command):
    lexicons = {"plain": SOME, "strict": STRICT}
    for name, table in lexicons.items():
        table.to_csv(f"{name}.csv")
    rows = pd.concat({name: table.stack() for name, table in lexicons.items()})
    rows = rows.rename_axis(["Context", "datum", "hypothesis"]).reset_index(name="weight")
    rows.assign(context_prior=np.repeat([2, 1], 4)).to_csv("long.csv", sep=";", index=False)
    wanted = vcc.rsa(lexicons, alpha=2, context_prior={"plain": 2})
    for files in ("plain.csv strict.csv --context_prior plain=2,strict=1", "long.csv"):
        printed = json.loads(vcc_command(f"rsa {files} --alpha 2 --json --out out").out)
        assert printed["contexts"] == ["plain", "strict"]
        assert_allclose(printed["learner"], wanted.learner)
        assert_allclose(pd.read_csv("out/context_posterior.csv", index_col=0), wanted.context_posterior)
        assert Path("out/teachers.csv").read_text().startswith("context,datum,hypothesis,weight")
    assert "Only `vcc rsa` takes contexts" in vcc_command("solve long.csv").err
