"""An agent that knows nothing of sgpo. It routes a customer's message, and asks once more after an invalid reply."""

from openai import OpenAI

TEAMS = ("billing", "shipping", "account")
INSTRUCTION = f"Name the team for the message: {', '.join(TEAMS)}."


def route(client, message):
    chat = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": message}]
    for _ in range(2):
        reply = client.chat.completions.create(model="policy", messages=chat, max_tokens=6).choices[0].message.content
        if len(named := [team for team in TEAMS if team in reply.lower()]) == 1:
            return named[0]
        chat += [
            {"role": "assistant", "content": reply},
            {"role": "user", "content": "Which team? Answer in one word."},
        ]
    return None


def episode(base_url, api_key, row):
    """All that was added for training."""
    return route(OpenAI(base_url=base_url, api_key=api_key), row["problem"]) == row["team"]
