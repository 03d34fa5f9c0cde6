"""A teacher model writes training chats from the user's questions and answers, or from their documents."""
