"""Counts of what a model really computed, which the ledger turns into FLOPs."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class Work:
    """In forward passes: a backward pass counts as two."""

    tokens: int = 0
    """Tokens that went through the layers."""
    pairs: int = 0
    """Query and key pairs that one head of one layer attended over."""
    logits: int = 0
    """Positions that went through the output head."""

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.pairs + other.pairs, self.logits + other.logits)

    def __mul__(self, passes: int) -> "Work":
        return Work(self.tokens * passes, self.pairs * passes, self.logits * passes)


@dataclass(frozen=True, slots=True)
class Drafted:
    """What became of the drafts of an answer."""

    accepted: int = 0
    """Tokens that took no pass of their own."""
    rejected: Work = field(default_factory=Work)
    """Beyond the work that the answer takes without drafts."""

    def __add__(self, other: "Drafted") -> "Drafted":
        return Drafted(self.accepted + other.accepted, self.rejected + other.rejected)


def causal_pairs(length: int) -> int:
    return length * (length + 1) // 2


def decoding_work(prompt: int, cached: int, generated: int) -> Work:
    """Of one sample, where the first `cached` tokens of its prompt came from a prefix cache."""
    return replace(work_after(cached, prompt + generated - 1 - cached), logits=generated)


def work_after(length: int, tokens: int) -> Work:
    """Of decoding so many further tokens."""
    return Work(tokens, causal_pairs(length + tokens) - causal_pairs(length), tokens)
