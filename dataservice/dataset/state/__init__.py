"""Cursors, saved states, and what changes at a resume."""
