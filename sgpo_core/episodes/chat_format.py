"""Between messages and tokens, by the model's chat template. What the policy wrote is never tokenised again."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from sgpo_core.episodes.call_formats import FORMATS, TAGGED_JSON, with_nulls
from sgpo_core.episodes.tools import BadCall, Bare, typed
from sgpo_core.errors import InputError
from sgpo_core.problems.chat import Message
from sgpo_core.problems.prompts.render import encode, render
from sgpo_core.problems.prompts.tools import as_plain_message, as_users_message, describing, shows_tools

# Stand-ins that every template passes through unchanged.
_TURN, _LITERAL = "sgpo0turn0", "sgpo0literal{}z"
_LITERALS = re.compile(_LITERAL.format(r"(\d+)"))
_THINKING, _THOUGHT = "<think>", "</think>"
_QUESTION = {"role": "user", "content": "sgpo0question0"}


class Call(NamedTuple):
    name: str
    arguments: Any


class ChatFormat:
    def __init__(
        self, tokenizer: Any, tools: Sequence[Any], variables: dict[str, Any], stop_ids: Sequence[int]
    ) -> None:
        self.tokenizer, self._tools, self._variables = tokenizer, list(tools), variables
        self._with_tools = lru_cache(256)(lambda own: ChatFormat(tokenizer, json.loads(own), variables, stop_ids))
        self._stops = re.compile("|".join(re.escape(tokenizer.decode([token])) for token in stop_ids))
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = sorted(special, key=lambda token: (-len(token), token))
        self._any_special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")
        self._is_native = bool(tools) and shows_tools(tokenizer, tools, variables)
        self._shows_calls = self._is_native and _TURN in self._exchange([(tools[0]["function"]["name"], "")], True)
        self._format = self._find_format() if self._shows_calls else TAGGED_JSON
        self._opens_thinking = bool(tools) and self._render([_QUESTION]).rstrip().endswith(_THINKING)

    def with_tools(self, tools: Sequence[Any]) -> "ChatFormat":
        return self._with_tools(json.dumps(tools))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        own = [self._as_literals(each) for each in messages]
        if not self._shows_calls:
            own = [as_plain_message(each) if self._is_unknown(each) else each for each in own]
        own = describing(own, self._tools) if self._tools and not self._is_native else own
        return self._tokens(self._render(own), is_whole=True)

    def calls_in(self, text: str) -> list[Call]:
        """Those outside its thinking. Raises BadCall."""
        if not self._tools:
            return []
        calls = self._parse(self._after_thinking(text), self._format)
        return list(map(_with_bare_texts, calls)) if self._calls_field.get("content") == "xml-inline" else calls

    def typed(self, call: Call) -> Call:
        """For a caller that takes arguments as JSON. Raises BadCall."""
        if not isinstance(call.arguments, dict):
            raise BadCall("the arguments must be an object, with a name for each")
        schema: dict[str, Any] = next(
            (own for own in self._tools if own["function"]["name"] == call.name), {"function": {}}
        )
        return Call(call.name, typed(call.arguments, schema))

    def message(self, text: str, calls: Sequence[Call]) -> Message:
        """A turn as a chat holds it."""
        if not calls:
            return {"role": "assistant", "content": text}
        opening = re.compile(self._calls_field.get("open_pattern") or re.escape(str(self._calls_field.get("open"))))
        first = opening.search(text, len(text) - len(self._after_thinking(text)))
        said = text[: first.start() if first else None].rstrip().removesuffix("<tool_call>").rstrip()
        functions = [{"type": "function", "function": call._asdict()} for call in calls]
        return {"role": "assistant", "content": said, "tool_calls": json.loads(json.dumps(functions))}

    @property
    def _calls_field(self) -> dict[str, Any]:
        return dict(self._format["fields"]["tool_calls"])

    def _is_unknown(self, message: Message) -> bool:
        """To a template that shows no calls."""
        return "tool_calls" in message or (message["role"] == "tool" and not self._is_native)

    def _after_thinking(self, text: str) -> str:
        """The mark that ends thinking is only text within the argument of a call."""
        if _THOUGHT not in text:
            return text
        rest = text.partition(_THOUGHT)[2]
        replies = [rest, text] if self._opens_thinking else [text, rest]
        for reply in [rest] if text.lstrip().startswith(_THINKING) else replies:
            with suppress(BadCall):
                if (calls := self._parse(reply, self._format)) and repr(calls).count(_THOUGHT) >= reply.count(_THOUGHT):
                    return reply
        return text.rpartition(_THOUGHT)[2]

    def results(self, results: Sequence[tuple[str, str]], turn_has_ended: bool) -> list[int]:
        """All between a turn and the next, for each tool's name and result.

        It is cut from a made-up exchange, so a template that rewrites earlier turns changes nothing.
        """
        own = [(name, self._as_literals(result)) for name, result in results]
        after = self._exchange(own, self._shows_calls).partition(_TURN)[2]
        if not (end := self._stops.search(after)):
            return self._tokens(after)
        # Some tokenizers put a space before a text, but not after a special token.
        return self._tokens(after[end.start() :])[turn_has_ended:]

    def shortened(self, text: str, most_tokens: int) -> str:
        """Its end stays too, since that is where a program's error or result is."""
        reach, half = 100 * most_tokens, most_tokens // 2
        text = text.encode(errors="replace").decode()
        tokens = self._plain(text if len(text) <= 2 * reach else text[:reach] + text[-reach:])
        if len(tokens) <= most_tokens and len(text) <= 2 * reach:
            return text
        return " [...] ".join(self.tokenizer.decode(part) for part in (tokens[:half], tokens[-half:]))

    def _exchange(self, results: Sequence[tuple[str, str]], as_calls: bool) -> str:
        turn: Message = {"role": "assistant", "content": _TURN}
        if not self._is_native:
            return self._render([_QUESTION, turn, as_users_message([result for _, result in results])])
        ids = [f"call{number:05}" for number in range(len(results))]
        calls = [
            {"type": "function", "id": own, "function": {"name": name, "arguments": {"text": _TURN * (own == ids[0])}}}
            for own, (name, _) in zip(ids, results, strict=True)
        ]
        replies = [
            {"role": "tool", "tool_call_id": own, "name": name, "content": result}
            for own, (name, result) in zip(ids, results, strict=True)
        ]
        return self._render([_QUESTION, turn | {"content": "", "tool_calls": calls} if as_calls else turn, *replies])

    def _find_format(self) -> dict[str, Any]:
        """The one that reads back a call as the template writes it."""
        name = self._tools[0]["function"]["name"]
        before, _, after = self._exchange([(name, "")], True).partition(_TURN)
        if not (end := self._stops.search(after)):
            raise InputError(
                f"No stop token follows a call in the model's chat template ({after[:60]!r}). Add it to sampling.stop."
            )
        written = before.rpartition(_QUESTION["content"])[2] + _TURN + after[: end.start()]
        for own in (*FORMATS, *filter(None, [getattr(self.tokenizer, "response_template", None)])):
            with suppress(BadCall):
                if self._parse(written, own) == [Call(name, {"text": _TURN})]:
                    return dict(own)
        raise InputError(
            f"sgpo cannot read this model's calls of tools, which look like {written.replace(_TURN, '…')[-120:]!r}. "
            "Describe them as `response_template` in its tokenizer_config.json."
        )

    def _parse(self, text: str, template: dict[str, Any]) -> list[Call]:
        try:
            read = self.tokenizer.parse_response(with_nulls(text, template), template, prefix="")
            found = read.get("tool_calls") or []
            calls = [own["function"] for own in found]
            return [Call(str(own["name"]), _as_object(own.get("arguments", {}))) for own in calls]
        except (KeyError, TypeError, AttributeError):
            raise BadCall("a call needs a name and its arguments") from None
        except (ValueError, RecursionError) as error:
            raise BadCall(f"the call is malformed ({getattr(error.__cause__, 'msg', 'it cannot be read')})") from None

    def _render(self, messages: list[Message]) -> str:
        return render(messages, self._tools if self._is_native else [], self.tokenizer, self._variables)

    def _as_literals(self, text: Any) -> Any:
        """Text that only looks like a special token must not end a turn, or begin one."""
        if isinstance(text, dict):
            return {name: self._as_literals(own) for name, own in text.items()}
        if not isinstance(text, str):
            return [*map(self._as_literals, text)] if isinstance(text, list) else text
        return self._any_special.sub(lambda found: _LITERAL.format(self._special.index(found[0])), text)

    def _tokens(self, text: str, is_whole: bool = False) -> list[int]:
        first, *rest = _LITERALS.split(text)
        tokens = encode([first], [False], self.tokenizer)[0] if is_whole else self._marked_up(first)
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            tokens += self._plain("".join(self._special[int(number) :][:1])) + self._marked_up(following)
        return tokens

    def _marked_up(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _plain(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


def _with_bare_texts(call: Call) -> Call:
    return Call(call.name, {name: Bare(own) if isinstance(own, str) else own for name, own in call.arguments.items()})


def _as_object(arguments: Any) -> Any:
    """Some models write them as JSON within JSON."""
    return json.loads(arguments) if isinstance(arguments, str) else arguments
