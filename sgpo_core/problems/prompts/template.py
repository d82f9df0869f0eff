"""Applies a chat template, with the clock stopped."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sgpo_core.problems.chat import Message

# Some templates print today's date, which would give one key another prompt each day.
_TODAY = datetime(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


def templated(tokenizer: Any, messages: Sequence[Message], **options: Any) -> str:
    source = tokenizer.get_chat_template(tools=options.get("tools"))
    source = _CLOCK.sub(lambda call: json.dumps(_TODAY.strftime(call["format"]), ensure_ascii=False), source)
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **{"chat_template": source} | options))
