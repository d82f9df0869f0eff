"""What every sampler must do with stop strings."""

from dataclasses import replace

from sgpo_core.rollout.sampler import Decoding, Request
from sgpo_core.rollout.stop_strings import StopStrings
from support.tiny import EOS, tokenizer


def check_stop_strings(sample, folder, temperature=1.0):
    """The same seeds give the same answers as without them, up to the token that completes the first."""
    requests, free, decode = [Request([12, 4, 1], range(24))], Decoding(20, (), temperature), tokenizer().decode
    whole = sorted(sample(requests, free), key=lambda rollout: rollout.index)
    pairs = (own.tokens[at : at + 2] for own in whole for at in range(4, 18) if max(own.tokens[at : at + 2]) < EOS)
    strings = tuple(dict.fromkeys(map(decode, pairs)))[:5]
    stopped = sample(requests, replace(free, stop_strings=StopStrings(strings, str(folder))))
    assert {rollout.finished for rollout in stopped} == {True, False}
    for rollout in stopped:
        own = whole[rollout.index]
        end = next((end for end in range(21) if any(string in decode(own.tokens[:end]) for string in strings)), None)
        assert (rollout.tokens, rollout.finished) == (own.tokens[:end], end is not None)
        assert len(rollout.logprobs) == len(rollout.versions) == len(rollout.tokens)
