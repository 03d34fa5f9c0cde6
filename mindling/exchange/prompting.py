"""How other programs must prompt a model, so that it sees what it saw in training."""

from mindling.errors import MindlingError
from mindling.model.folder import LoadedModel
from mindling.tokenizer.bpe import START
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.templates import our_template


def chatml_format(loaded: LoadedModel) -> ChatFormat | None:
    """None for a base model, and for a model from elsewhere that chats in some other format."""
    try:
        return ChatFormat.of(loaded.tokenizer) if loaded.can_chat else None
    except MindlingError:
        return None


def gguf_chat_template(loaded: LoadedModel) -> str | None:
    """None for a base model, since Ollama would wrap every prompt in it."""
    if chat := chatml_format(loaded):
        return our_template(chat.default_system, chat.switch, for_gguf=True)
    return loaded.tokenizer.chat_template if loaded.can_chat else None


def needs_start_token(loaded: LoadedModel) -> bool:
    """Whether every prompt begins with the start token. llama.cpp does not double one that a template has written."""
    if chatml_format(loaded) is not None:
        return loaded.tokenizer.start_token == START
    return loaded.tokenizer.has_start_token
