"""The sampler's rate with 256 episodes at once, when sgpo runs their tool and when an agent in its own process does.

The model is made to call the calculator once in every episode: its real sampler draws each turn, whose tokens are then
replaced. So both sides decode the same number of tokens, after nearly the same prompts. With `--apart`, the sampler
has one core to itself and the agents have the others, as they would beside a GPU.
"""

import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil
import torch
from common import model_folder
from transformers import AutoTokenizer

from sgpo_core.config.environment import EnvironmentSettings
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.episodes.calculator import calculator
from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.environment import Episodes
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.episodes.tools import schema_of
from sgpo_core.modeling.cpu import reuse_freed_memory
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rewards.grade import Grade, Origin, Verdict, done
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Problem
from sgpo_core.rollout.sample_queue import LocalQueue
from sgpo_core.rollout.sampler import Decoding
from sgpo_core.rollout.stop_strings import StopStrings
from sgpo_core.rollout.torch_sampler import TorchSampler

PROBLEMS, GROUP = 32, 8
APART, CORES = "--apart" in sys.argv, sorted(os.sched_getaffinity(0))
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "12 * 34"}}</tool_call>'
ANSWER = "I asked the calculator for the product of the two numbers that you named, and it tells me that this is 408."
AGENT = f"""
import json
from openai import OpenAI

TOOLS = [{schema_of("calculator", calculator)!r}]

def play(base_url, api_key, row):
    client, chat = OpenAI(base_url=base_url, api_key=api_key), [{{"role": "user", "content": row["problem"]}}]
    while True:
        reply = client.chat.completions.create(model="policy", messages=chat, tools=TOOLS)
        if not (message := reply.choices[0].message).tool_calls:
            return message.content
        chat += [message, {{"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "408"}}]
"""


class Scripted(TorchSampler):
    def __init__(self, folder, tokenizer):
        super().__init__(load_model(ModelSpec(folder)))
        self._tokenizer, self._turns = tokenizer, {}

    def add(self, requests, decoding):
        for number, request in requests.items():
            text = ANSWER if "<tool_response>" in self._tokenizer.decode(request.prompt) else CALL
            self._turns[number] = [*self._tokenizer.encode(text), self._tokenizer.eos_token_id]
        limited = {number: replace(own, max_tokens=len(self._turns[number])) for number, own in requests.items()}
        super().add(limited, replace(decoding, stop_ids=()))

    def step(self):
        return [replace(own, tokens=self._turns[own.request], finished=True) for own in super().step()]


def tokens_per_second(sampler, tokenizer, **settings):
    with closing(EnvironmentSpec.find(EnvironmentSettings(**settings), VerifierSettings())) as spec:
        chat, jobs = ChatFormat(tokenizer, spec.schemas, {}, [tokenizer.eos_token_id]), []
        for number in range(PROBLEMS):
            messages = [{"role": "user", "content": (question := f"What is {number + 10} times 34?")}]
            origin = Origin(messages=messages, record=f'{{"columns": {{"problem": "{question}"}}}}')
            jobs.append(
                Job(
                    Problem(question, chat.prompt(messages), origin=origin), range(number * GROUP, (number + 1) * GROUP)
                )
            )
        ungraded = done(Grade(Verdict.NOT_APPLICABLE, None))
        environment = Episodes(spec, [spec.controller("direct")], {"": chat}, 512, lambda _: ungraded, StopStrings)
        for agents in psutil.Process().children(recursive=True) if APART else ():
            agents.cpu_affinity(CORES[1:])
        started, passes, decoding = perf_counter(), sampler.passes, Decoding(128, (tokenizer.eos_token_id,))
        played = [own for _, own in roll_out(as_room_allows(jobs), environment, LocalQueue(sampler), decoding)]
        seconds = perf_counter() - started
    assert {own.episode.turns for own in played} == {2}, played[0].episode
    read = sum(own.work.tokens for own in played)
    print(f"{', '.join(settings)}: {seconds:.0f} s, {sampler.passes - passes} passes over {read:,} tokens", flush=True)
    return sum(own.length for own in played) / seconds


if __name__ == "__main__":
    reuse_freed_memory()
    if APART:
        torch.set_num_threads(1)
        os.sched_setaffinity(0, CORES[:1])
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    sampler = Scripted(model_folder(), AutoTokenizer.from_pretrained(model_folder()))
    with TemporaryDirectory() as folder:
        (file := Path(folder, "agent.py")).write_text(AGENT)
        built_in = tokens_per_second(sampler, tokenizer, tools="calculator")
        agents = tokens_per_second(sampler, tokenizer, agent=f"{file}:play", max_agents=PROBLEMS * GROUP)
    print(f"Tokens a second: {built_in:.0f} with the tool, {agents:.0f} with agents ({agents / built_in - 1:+.0%}).")
