"""Telling whether a model got better: metrics with their intervals, replies, and the report that compares them."""
