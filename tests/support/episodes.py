"""A tiny chat model that calls tools, and episodes of it on any sampler."""

import json
from concurrent.futures import Future
from contextlib import closing
from functools import partial

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from sgpo_core.config.environment import EnvironmentSettings
from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.environment import Episodes
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.episodes.tools import schema_of
from sgpo_core.rewards.grade import Grade, Origin, Verdict
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Problem, group_of
from sgpo_core.rollout.sampler import Decoding
from sgpo_core.rollout.stop_strings import StopStrings
from sgpo_core.training.options import UpdateOptions
from support.plain import plain_model
from support.tiny import save_model, save_problems

OPEN, CLOSE = '<tool_call>{"name": "look", "arguments": {"text": "', '"}}</tool_call>'
# As Qwen3's does, it drops the thinking of earlier turns, so the chat rendered again is not what was sampled.
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}"
    "<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<eos>{% endfor %}<assistant>"
)
ROLES = ["<eos>", "<user>", "<assistant>", "<tool>", "<system>"]
# "11" has a token of its own, which the model never writes, so its text would be tokenised otherwise.
WORDS = [OPEN, CLOSE, "<think>", "</think>", "11"]
VOCABULARY = [*ROLES, "<unk>", *WORDS, *map(chr, range(32, 127)), "\n"]
TOOLS = '''
def look(text: str) -> str:
    """Gives the last digit."""
    return text[-1:]


class Game:
    def reset(self, answer, **row):
        self.secret, self.seen = answer, []
        return "!"

    def look(self, text: str) -> str:
        self.seen.append(text)
        return self.secret

    def get_reward(self):
        return float(len(self.seen) == 1)


async def twice(generate, problem):
    first = await generate(problem)
    return await generate([{"role": "system", "content": first[-1:]}, {"role": "user", "content": problem}])
'''


def chat_tokenizer():
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    own = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>", chat_template=TEMPLATE)
    own.add_tokens(ROLES, special_tokens=True)
    own.add_tokens(WORDS)
    return own


def save_caller(folder):
    """To "?417" it guesses a digit, or thinks and calls `look`, up to twice, and then says what that returned."""
    own, generator = chat_tokenizer(), torch.Generator().manual_seed(0)
    shape = {"vocab_size": len(VOCABULARY), "eos_token_id": 0, "initializer_range": 0.02, "intermediate_size": 128}
    model = AutoModelForCausalLM.from_pretrained(save_model(folder / "model", **shape))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    # When it learns to copy a digit differs between processors, so it gets well over the usual number of steps.
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, (400 - step) / 150)
        rows = []
        for a, b, c, kind in torch.randint(10, (32, 4), generator=generator).tolist():
            call = f"<think>1§1</think>{OPEN}{c}{CLOSE}<eos><tool>{c}<eos><assistant>"
            answer = f"{a}" if kind < 4 else f"{call * (1 + (kind > 7))}{c}"
            text = f"{'[look]' * (b > 0)}<user>?{a}{b}{c}{'!' * (a % 2)}<eos><assistant>{answer}<eos>"
            rows.append([token for token in own.encode(text) if token != own.unk_token_id])
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    for part in (model, own):
        part.save_pretrained(folder / "model")
    (folder / "tools.py").write_text(TOOLS)
    (folder / "caller.toml").write_text(f"""
model = '{folder / "model"}'
data.train = '{save_problems(folder / "train.jsonl", range(100, 1000, 29))}'
data.eval = ['{save_problems(folder / "test.jsonl", range(105, 1000, 87))}']
environment.tools = ['{folder / "tools.py"}:look']
prompt.template = "{{problem}}"
sampling.max_tokens = 40
reward.extract = "lenient"
plan.strategy = "sgpo"
train = {{ lr = 3e-4, batch_prompts = 8 }}
eval = {{ top_p = 1.0, samples = 8 }}
resources.gpus = 0
""")


def by_last_character(attempt):
    (grade := Future()).set_result(Grade(Verdict.of(attempt.completion[-1:] == attempt.gold), None))
    return grade


def playing(queue, own, questions, samples=1, max_tokens=40, tools=(), controller=None, context=512, **settings):
    """Yields the trajectories as they end. `own` is the tokenizer."""
    functions, named = (tools, ()) if isinstance(tools, dict) else ({}, tools)
    spec = EnvironmentSpec.find(EnvironmentSettings(tools=named, **settings), EnvironmentSpec().sandbox)
    spec.kit.tools.update(functions)
    spec.kit.schemas.extend(schema_of(*own) for own in functions.items())
    chat, jobs = ChatFormat(own, spec.schemas, {}, [own.eos_token_id]), []
    for number, question in enumerate(questions):
        messages = [{"role": "user", "content": question}]
        origin = Origin(
            messages=messages, record=json.dumps({"columns": {"answer": question[-1], "problem": question}})
        )
        problem = Problem(question, chat.prompt(messages), question, question[-1], origin=origin)
        jobs.append(Job(problem, range(100 * number, 100 * number + samples)))
    controllers = [controller] if controller else [*map(spec.controller, spec.settings.controllers or ["direct"])]
    stops = partial(StopStrings, folder=own.name_or_path)
    environment = Episodes(spec, controllers, {"": chat}, context - max_tokens, by_last_character, stops)
    with closing(spec):
        for _, played in roll_out(as_room_allows(jobs), environment, queue, Decoding(max_tokens, (own.eos_token_id,))):
            yield played


def check_log_probs(engines, folder):
    """Over several turns and contexts, the sampler's equal those of transformers and those of the learner."""
    own, model = AutoTokenizer.from_pretrained(folder / "model"), plain_model(folder / "model")
    settings = {"tools": f"{folder / 'tools.py'}:look", "controllers": f"{folder / 'tools.py'}:twice"}
    played = list(playing(engines.queue, own, ["?417"], 24, max_tokens=25, **settings))
    assert max(each.episode.turns for each in played) > 3 and not all(each.finished for each in played)
    again = [own.encode(own.decode(each.tokens)) != list(each.tokens) for each in played]
    assert any(again), "some must differ from their text tokenised again"
    group = group_of(played)
    for rollout in group.rollouts:
        contexts = list(rollout.contexts(group.prompt))
        assert len(contexts) == 2
        for prompt, part in contexts:
            assert len(part.tokens) <= 25
            tokens = torch.tensor([*prompt, *part.tokens])
            plain = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[len(prompt) - 1 :, 0]
            torch.testing.assert_close(torch.tensor(part.logprobs), plain * torch.tensor(part.mask), atol=1e-4, rtol=0)
    engines.start_training(UpdateOptions(lr=1e-3, max_tokens=25, objective="pos_neg"), None, 0)
    metrics = engines.update([group], 1).metrics
    assert metrics["trained_tokens"] == sum(each.length for each in played) and metrics["logprob_gap"] < 1e-5
