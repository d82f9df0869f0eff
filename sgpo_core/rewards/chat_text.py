"""A text that TRL's functions can also read as a chat. Nothing but their code tells which of the two they expect."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]


class ChatText(str):
    """It is a plain text in all but one thing: `text[0]["content"]`, an error on any other, reads a message."""

    messages: Sequence[Message]

    @classmethod
    def of(cls, text: str, messages: Sequence[Message]) -> "ChatText":
        (own := cls(text)).messages = messages
        return own

    def __getitem__(self, place: Any) -> str:
        if not (isinstance(place, int) and -len(self.messages) <= place < len(self.messages)):
            return super().__getitem__(place)
        (character := _Character(self[place:][:1])).message = self.messages[place]
        return character


class _Character(str):
    message: Message

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)
