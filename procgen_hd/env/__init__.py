"""Gymnasium envs, their options, and adapters for code written against `procgen`."""
