import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout.stop_strings import StopStrings
from sgpo_core.rollout.torch_sampler import TorchSampler
from support.ranks import sample_on
from support.runs import run
from support.stops import check_stop_strings

PIECES = ["</", "answer", ">", ">\n", "\n", "Q", ":", " ", "答", "案", "a"]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_both_paths_of_the_torch_sampler_stop(tiny, architecture):
    sampler = TorchSampler(load_model(ModelSpec(str(tiny(architecture)))))
    check_stop_strings(lambda *arguments: sample_on(sampler, *arguments), tiny(architecture))


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    """Some of its tokens hold several characters, and others a part of one."""
    core, folder = ByteLevelBPETokenizer(), tmp_path_factory.mktemp("bytes")
    core.train_from_iterator(["answer>\n\n </answer>: Q:"] * 9, vocab_size=300, show_progress=False)
    (tokenizer := PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)).save_pretrained(folder)
    return tokenizer, StopStrings(("</answer>", "\nQ:", "答案"), str(folder))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, "</answer", "\nQ"]), max_size=12))
def test_a_string_is_found_however_it_was_tokenised(bytewise, pieces):
    tokenizer, stops = bytewise
    tokens = [token for piece in pieces for token in tokenizer.encode(piece)]
    found = (end for end in range(len(tokens) + 1) for own in stops.strings if own in tokenizer.decode(tokens[:end]))
    assert stops.end(tokens) == next(found, None)


def test_the_text_ends_before_the_string_unless_that_closes_a_tag(bytewise):
    assert [bytewise[1].cut(text) for text in ("4\nQ: 5", "4</answer>\n")] == ["4", "4</answer>"]


def test_a_run_stores_stopped_answers_as_finished(recipe, tiny, tmp_path):
    overrides = [f"model={tiny()}", "sampling.max_tokens=24", "sampling.stop=['11', '23', '<end>']"]
    run(recipe, tmp_path, *overrides, command="profile")
    samples = pl.read_parquet(tmp_path / "shard" / "*" / "samples.parquet")
    stopped = samples.filter(pl.col("token_ids").list.tail(2).cast(pl.List(pl.Int64)).is_in([[1, 1], [2, 3]]))
    assert len(stopped) > 10 and stopped["finished"].all()
    assert not samples["text"].str.contains("11|23|<end>").any()
