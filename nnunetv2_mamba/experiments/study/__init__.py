"""Trains several models under one budget, and compares them in one report."""
