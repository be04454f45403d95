"""Procgen at any resolution, on OpenAI's own engine."""

from procgen_hd.env.adapters import ProcgenEnv, ProcgenGym3Env
from procgen_hd.env.options import GAMES
from procgen_hd.env.single import ProcgenSingleEnv, register_games
from procgen_hd.env.vector import ProcgenVectorEnv

__all__ = ["GAMES", "ProcgenEnv", "ProcgenGym3Env", "ProcgenSingleEnv", "ProcgenVectorEnv"]

register_games()
