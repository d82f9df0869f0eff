import pytest

from sgpo_core.errors import InputError
from sgpo_core.report.variants import check_target, load_variants


def test_strategies_cross_with_sweeps_and_seeds():
    variants = load_variants("demo", ["seed=5"], "sgpo, grpo:plan.group_size=2", ["train.lr=1e-5,1e-4"], 2)
    assert [variant.name for variant in variants[1:3]] == ["sgpo train.lr=1e-4", "grpo plan.group_size=2 train.lr=1e-5"]
    assert [(run.seed, run.plan.group_size, run.train.lr) for run in variants[3].runs] == [(5, 2, 1e-4), (6, 2, 1e-4)]


def test_commas_inside_lists_and_quotes_do_not_split():
    sweeps = ["resources.gpus=[0,1],0", "prompt.system=\"Think, then answer.\",Don't think,don't"]
    runs = [variant.runs[0] for variant in load_variants("demo", [], None, sweeps, 1)]
    assert [run.resources.gpus for run in runs[::3]] == [(0, 1), 0]
    assert [run.prompt.system for run in runs[:3]] == ["Think, then answer.", "Don't think", "don't"]


@pytest.mark.parametrize(
    ("strategies", "sweep", "cause"),
    [
        ("sgpo,nope", "plan.alpha=0", "(?s)plan.strategy = 'nope'.*variant 2"),
        ("sgpo,", "plan.alpha=0", "empty value"),
        (None, "plan.alpha=0,2", "plan.alpha = 2"),
        (None, "plan.alfa=0,1", "Did you mean plan.alpha"),
        (None, "plan.alpha=0.1,0.10", "same settings"),
        (None, "plan.alpha", "KEY=A,B"),
        (None, "seed=1,2", "--seeds"),
        (None, "resources.gpus=[0,1", "brackets"),
        (None, "data.eval=[]", "no benchmark"),
        ("sgpo", "plan.strategy=dapo", "varied twice"),
    ],
)
def test_bad_variants_name_their_cause(strategies, sweep, cause):
    with pytest.raises(InputError, match=cause):
        load_variants("demo", [], strategies, [sweep], 1)


@pytest.mark.parametrize("target", [63, -0.1, float("nan")])
def test_a_target_is_a_share(target):
    with pytest.raises(InputError, match="from 0 to 1"):
        check_target(target)
