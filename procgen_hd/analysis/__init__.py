"""Scores and statistics, figures, saliency, dormant neurons and video."""
