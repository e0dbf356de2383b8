"""Draws scenes of coloured shapes, and trains and scores the demo model on them."""
