import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import STORED

POINTS = "fit --config points --data.path t.csv"
LEXICON = "fit --config discrete --data.path words.csv"
FILES = {
    "words.csv": "word,x,y\na,1,2\nb,0,1\n",
    "negative.csv": "word,x,y\na,1,-2\nb,0,1\n",
    "t.csv": "x,y,same,word\n" + "".join(f"{i % 4},{i % 2},7,{'oops' if i == 5 else i}\n" for i in range(20)),
    "broken.yaml": "model: [\n",
    "typo.yaml": "model: {epsilon: much}\n",
    "future.yaml": "format_version: 99\n",
    "infinite.yaml": "model: {delta: inf}\n",
    "lexicon.yaml": "task: poetry\n",
}


def mixture(covariance="[[1, 0], [0, 1]]", means="[[0, 0]]", weights="null"):
    init_args = f"{{means: {means}, covariances: [{covariance}], weights: {weights}}}"
    return f"fit --data.marginal '{{init_args: {init_args}}}'"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train", "unknown command 'train'"),
        ("fit --config gaussian4", "The presets are attributes, digits, discrete, gaussian1, gaussian3, gaussian5"),
        ("fit --config broken.yaml", "broken.yaml, line 2 is not valid YAML"),
        ("fit --config typo.yaml", "error: model.epsilon: expected a number; got much"),
        ("fit --config future.yaml", "format_version 99"),
        ("fit --config lexicon.yaml", "unknown task 'poetry'"),
        ("fit --config points --config gaussian3", "different tasks: points and mixture"),
        ("fit --config", "--config needs a value"),
        ("fit --model.epsilom 1", "--model.epsilom"),
        ("fit --optimizer Adam", "--optimizer"),
        ("fit --model.epsilon -1", "model.epsilon must be a finite number, 0 or more"),
        ("fit --model.epsilon .nan", "model.epsilon must be a finite number"),
        ("fit --model.epsilon nan", "model.epsilon: expected a number"),
        ("fit --model.delta -0.5", "model.delta must be a finite number, 0 or more"),
        ("fit --model.delta .nan", "model.delta must be a finite number"),
        ("fit --model.delta inf", "try a large one"),
        ("fit --config infinite.yaml", "try a large one"),
        ("fit --model.vocabulary_size 0", "model.vocabulary_size must be"),
        ("fit --model.covariance round", "expected one of 'diagonal', 'full', 'tied', 'spherical'; got round"),
        ("fit --model.teacher.depth 0", "the teacher's depth must be"),
        ("fit --model.learner.variance_floor 0", "variance_floor must be"),
        ("fit --model.teacher nowhere.Teacher", "No module named 'nowhere'"),
        ("fit --model.learner own_classes.WithoutEventShape", "WithoutEventShape must return a distribution with"),
        ("fit --model.data_prior [1,2]", "model.data_prior needs 10 weights"),
        ("fit --config gaussian3 --model.data_prior [1,-2,1]", "model.data_prior[1] must be"),
        ("fit --config gaussian3 --model.data_prior [1,1,0]", "model.data_prior[2] is 0"),
        (mixture("[[1, 2], [2, 1]]"), "covariances[0] is not positive definite"),
        (mixture("[[1, 0.5], [0, 1]]"), "covariances[0] is not symmetric"),
        (mixture("[[1, 0], [0]]"), "covariances[0] must hold 2 × 2 numbers"),
        (mixture(means="[[0, 0], [1, 1]]"), "2 means but 1 covariances"),
        (mixture(means="[[0, .nan]]"), "means[0] must be finite"),
        (mixture(weights="[-1]"), "weights[0] must be"),
        (mixture(weights="[.nan]"), "weights[0] must be"),
        ("fit --data.path t.csv", "--config points"),
        ("fit --config points", "add --data.path"),
        ("fit --config points --data.path missing.csv", "there is no file"),
        (f"{POINTS} --data.columns [x,NO]", "has no column 'NO'; it has 'x', 'y'"),
        (POINTS, "line 7, column 'word': 'oops' is not a number"),
        (f"{POINTS} --data.columns [x,same] --model.vocabulary_size 2", "column 'same' is constant"),
        (f"{POINTS} --data.columns [x,y] --data.holdout 0", "4 distinct rows, fewer than model.vocabulary_size, 5"),
        (f"{POINTS} --data.holdout 1", "data.holdout is a share"),
        ("fit --trainer.max_epochs 3", "trainer.max_steps"),
        ("fit --trainer.max_steps 0", "trainer.max_steps must be"),
        ("fit --trainer.num_nodes 2", "nothing starts the other nodes"),
        ("fit --trainer.devices 2 --trainer.accelerator cpu --trainer.strategy fsdp", "fsdp"),
        ("fit --checkpoint_every 0", "checkpoint_every must be"),
        ("fit --trainer.precision bf16-true", "trainer.precision bf16-true is too coarse"),
        ("fit --trainer.default_root_dir t.csv", "cannot make"),
        ("fit --seed_everything -1", "seed_everything must be"),
        ("fit --name ../elsewhere", "name is the run's folder"),
        ("fit --config discrete --data.path negative.csv", "line 2, column 'y': the weight -2 is negative"),
        ("fit --config discrete --data.path missing.csv", "there is no file"),
        ("fit --config discrete --data.size 0", "data.size must be"),
        ("fit --config discrete --data.size 100000", "data.size"),
        ("fit --config discrete --data.repeats 0", "data.repeats must be"),
        ("fit --config discrete --data.repeats 1000000", "GB, and this process may use"),
        ("fit --config discrete --data.noise_scales [0.1,-1]", "data.noise_scales[1] must be"),
        ("fit --config discrete --data.noise_scales [0.1,0.1]", "0.1 more than once"),
        ("fit --config discrete --data.transpose true", "add --data.path"),
        ("fit --config discrete --model.delta inf", "try a large one"),
        ("fit --config discrete --model.epsilon 0 --model.delta 1", "epsilon = 0 needs delta = 0"),
        ("fit --config discrete --model.member 1", "model.member must be from 0 to 0"),
        ("fit --config discrete --model.minimisation joint --model.rounds 3", "model.rounds does not apply"),
        ("fit --config discrete --model.learner.width 0", "the learner's width must be"),
        ("fit --config discrete --model.learner vcc_lightning.GaussianLearner", "covariance"),
        ("fit --config discrete --model.vocabulary_size 3", "--model.vocabulary_size"),
        (f"{LEXICON} --data.size 3", "not both"),
        (f"{LEXICON} --data.long [word]", "data.long takes 2 or 3"),
        (f"{LEXICON} --model.data_prior 1,2,3", "data_prior needs 2 numbers"),
        (f"{LEXICON} --model.data_prior a=1,c=2", "unknown datum 'c'"),
        (f"{LEXICON} --model.hypothesis_prior x=1,y=-2", "hypothesis_prior['y'] must be"),
        (f"{LEXICON} --model.hypothesis_prior prior.csv", "there is no file prior.csv"),
        ("reproduce table3", "unknown study 'table3'. The studies are table1, perturbation, gaussians"),
        ("reproduce --recipe slow", "invalid choice: 'slow'"),
        ("reproduce --out t.csv", "--out must be a folder"),
        ("reproduce --out .", "is not empty, and is not a study's folder"),
        ("validate", "add --ckpt_path"),
        ("test --ckpt_path missing.ckpt", "there is no checkpoint missing.ckpt"),
        ("predict --ckpt_path t.csv", "damaged, or not a vcc_lightning checkpoint"),
        ("fit --ckpt_path foreign.ckpt", "is not a vcc_lightning checkpoint"),
    ],
)
def test_one_line_names_the_cause_and_nothing_is_written(vcc_command, line, cause):
    for name, content in FILES.items():
        Path(name).write_text(content)
    torch.save({"state_dict": {}}, "foreign.ckpt")
    before = set(Path().iterdir())

    outcome = vcc_command(line)

    assert outcome.status == 2
    assert cause in outcome.err and outcome.err.count("\n") == 1
    assert set(Path().iterdir()) == before


def without(entry):
    def damage(path):
        torch.save({name: value for name, value in torch.load(path).items() if name != entry}, path)

    return damage


def change_a_weight(path):
    weight = torch.load(path)["state_dict"]["pair.teacher.network.0.weight"].numpy()
    path.write_bytes(path.read_bytes().replace(weight.tobytes(), (2 * weight).tobytes()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "it is damaged"),
        (change_a_weight, "it is damaged"),
        (without("state_dict"), "it has no state_dict"),
        (without("optimizer_states"), "can be scored but not resumed"),
    ],
)
def test_a_damaged_checkpoint_is_refused(vcc_command, damage, cause):
    damage(Path(shutil.copytree(STORED / "format_1", "run"), "checkpoints/last.ckpt"))
    outcome = vcc_command("fit --ckpt_path run")
    assert outcome.status == 2 and cause in outcome.err


def test_the_status_reaches_the_shell():
    done = subprocess.run(
        [sys.executable, "-m", "vcc_lightning", "fit", "--model.epsilon=-1"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
