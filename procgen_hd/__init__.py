"""Procgen at any resolution."""
