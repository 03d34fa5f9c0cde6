"""Chats as questions with answers: whether those are fixed, as an FAQ's are, and how many a model gets right."""
