"""Weights in and out: the Hub, llama.cpp and MiniMind."""
