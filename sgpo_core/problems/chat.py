"""The chat around a problem."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

_TEMPLATED = re.compile(
    r"""(?:<\w+>\s*)?(?:<[|｜][\w▁]+[|｜]>|<start_of_turn>).*(?:[>｜|](?:assistant\b|chatbot)|_turn>model\b)
      | (?=.*<[|｜]user[|｜]>).*<[|｜]assistant[|｜]>\s*(?:<think>\s*)?\Z
      | (?:<s>\s*)?\[(?:INST|SYSTEM_PROMPT)\].*\[/INST\]
      | (?=.*\#\#\#\ Instruction:).*\#\#\#\ Response:\s*\Z
      | (?=.*\b(?:User|Human):).*\sAssistant:\s*(?:[^\n]{0,100}\s*<think>\s*)?\Z""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
# A quick first look, since few problems are in one.
_HINTS = ("ssistant", "SSISTANT", "CHATBOT", "INST]", "_turn>", "Response:")


@dataclass(frozen=True)
class Chat:
    before: list[Message] = field(default_factory=list)
    """The system message and the earlier turns."""
    after: list[Message] = field(default_factory=list)
    """Calls of tools and their results. A last message from the assistant is a prefill."""
    tools: list[Any] = field(default_factory=list)

    def dump(self) -> str | None:
        """For the column `history`: a plain list where there are only earlier messages."""
        if self.after or self.tools:
            return json.dumps(vars(self))
        return json.dumps(self.before) if self.before else None

    @classmethod
    def load(cls, history: str | None) -> "Chat":
        parts = json.loads(history or "[]")
        return cls(parts) if isinstance(parts, list) else cls(**parts)


def is_templated(text: str) -> bool:
    """Whether a chat template has written this text already, up to the assistant's turn."""
    return any(map(text.__contains__, _HINTS)) and bool(_TEMPLATED.match(text))
