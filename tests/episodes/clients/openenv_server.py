"""A real OpenEnv server, with room for one session as by default."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Higher(Environment):
    def reset(self, seed=None, answer="0"):
        self.secret = int(answer)
        return Hint(hint="Guess.")

    def step(self, action):
        won = action.number == self.secret
        return Hint(hint="right" if won else "higher", reward=float(won), done=won)

    @property
    def state(self):
        return State()


uvicorn.run(create_fastapi_app(Higher, Guess, Hint), host="127.0.0.1", port=int(sys.argv[1]))
