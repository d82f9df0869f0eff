import json
import random
from pathlib import Path

import pytest

from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError
from sgpo_core.problems import fingerprint, load_problems, messages_for
from sgpo_core.problems.sources.builtin import generate

SVAMP = Path(__file__).parents[3] / "shared/data/problems/svamp.json"


def sides(file, *overrides):
    data = load_settings("svamp", [f"data.train={file}", *overrides]).data
    sources = data.train_sources()[0], *data.eval_sources()
    return [load_problems(source, data.seed, lambda golds: [True] * len(golds)).problems for source in sources]


def stories(path, count=30):
    """Each story is told four times, with other numbers and another question."""
    rng, rows = random.Random(0), []
    for story in range(count):
        name, thing, place, verb = ("".join(rng.choices("abcdefgh", k=7)) for _ in range(4))
        for question in ("How many are left?", "How many in all?", "How many more?", "What did they have at first?"):
            text = f"{name} has {rng.randrange(99)} {thing} at the {place}, and {verb} {rng.randrange(99)}. {question}"
            rows.append({"question": text, "answer": "1", "plot_id": story})
    path.write_text(json.dumps(rows))
    return path


@pytest.mark.parametrize("seed", range(3))
def test_a_story_stays_on_one_side(tmp_path, seed):
    train, held_out = sides(stories(tmp_path / "stories.json"), f"data.seed={seed}")
    told = [{json.loads(columns)["plot_id"] for columns in side["columns"]} for side in (train, held_out)]
    assert (len(train), len(held_out)) == (96, 24)
    assert not told[0] & told[1]


def test_the_seed_and_the_side_are_in_the_fingerprint(tmp_path):
    data = load_settings("svamp", [f"data.train={stories(tmp_path / 'stories.json')}"]).data
    prints = [
        fingerprint(source, seed) for source in (data.train_sources()[0], *data.eval_sources()) for seed in (0, 1)
    ]
    assert len(set(map(json.dumps, prints))) == 4


def test_a_benchmark_of_ones_own_leaves_all_problems_to_training(tmp_path):
    train, benchmark = sides(stories(tmp_path / "stories.json"), "data.eval=builtin:arithmetic-test")
    assert (len(train), len(benchmark)) == (120, 256)


def test_one_family_cannot_be_split(tmp_path):
    with pytest.raises(InputError, match="largest family of similar problems has 512"):
        sides("builtin:arithmetic")


@pytest.mark.parametrize("name", ["holdout:20", "holdout:0", "holdout:", '["holdout:0.1", "holdout:0.2"]'])
def test_a_bad_share(name):
    with pytest.raises(InputError, match="holdout:"):
        load_settings("svamp", [f"data.eval={name}"])


@pytest.mark.skipif(not SVAMP.exists(), reason="needs SVAMP")
def test_svamps_retold_stories_stay_together():
    train, held_out = sides(SVAMP)
    assert (len(train), len(held_out)) == (800, 200)
    for word in ("Buckingham", "typhoon", "push-ups", "junk mail", "Paco", "balloons", "grasshopper", "bird families"):
        assert train["problem"].str.contains(word).any() != held_out["problem"].str.contains(word).any()


def test_examples_are_earlier_turns_under_the_same_template():
    example = 'prompt.examples=[{problem = "1+1", answer = 2}, {problem = "2+2", answer = "4"}]'
    prompt = load_settings(None, [example, "prompt.template=Q: {problem}"]).prompt
    chat = messages_for("3+3", json.dumps([{"role": "system", "content": "Be brief."}]), prompt)
    assert [message["content"] for message in chat] == ["Be brief.", "Q: 1+1", "2", "Q: 2+2", "4", "Q: 3+3"]


def test_the_extremes_benchmark_shares_no_numbers_with_training():
    def numbers(row):
        return frozenset(int(word.strip(",?")) for word in row["problem"].split() if word[0].isdigit())

    train, test = (generate(f"builtin:extremes{part}", 0) for part in ("", "-test"))
    assert len({numbers(row) for row in train + test}) == 768
    for row in train + test:
        assert int(row["answer"]) == (min if "smallest" in row["problem"] else max)(numbers(row))
