"""How llama.cpp and Ollama must prompt a model, so that it sees what it saw in training.

llama.cpp reads that from the GGUF file, and Ollama from a Modelfile beside it.
"""

from pathlib import Path

from mindling.errors import MindlingError
from mindling.model.folder import LoadedModel
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import END, START
from mindling.tokenizer.templates import our_template


def gguf_chat_template(loaded: LoadedModel) -> str | None:
    """None for a base model, since Ollama would wrap every prompt in it."""
    if chat := loaded.chat_format:
        return our_template(chat.default_system, chat.switch, for_gguf=True)
    return loaded.tokenizer.chat_template if loaded.can_chat else None


def needs_start_token(loaded: LoadedModel) -> bool:
    """Whether every prompt begins with the start token. llama.cpp does not double one that a template has written."""
    if loaded.chat_format is not None:
        return loaded.tokenizer.start_token == START
    return loaded.tokenizer.has_start_token


def claim_modelfile(gguf_file: Path, *, overwrite: bool) -> Path:
    """`Modelfile` beside the GGUF file, or `NAME.gguf.Modelfile` where another model already has that name."""
    if '"' in gguf_file.name or not gguf_file.name.isprintable() or gguf_file.name == "Modelfile":
        raise MindlingError(f"A Modelfile cannot point to {gguf_file.name!r}. Use a plain name, such as model.gguf.")
    own_name = gguf_file.with_name(f"{gguf_file.name}.Modelfile")
    for path in (gguf_file.with_name("Modelfile"), own_name):
        if not path.exists():
            return path
        if overwrite and path.is_file() and _from_line(gguf_file.name).encode() in path.read_bytes():
            return path
    raise MindlingError(f"{own_name} already exists. Delete it, or choose another --out.")


def modelfile_text(loaded: LoadedModel, gguf_name: str) -> str:
    sampling = Sampling()
    lines = [
        _from_line(gguf_name),
        *_prompt_lines(loaded),
        f"PARAMETER num_ctx {min(loaded.model.config.max_position_embeddings, 8192)}",
        f"PARAMETER temperature {sampling.temperature}",
        f"PARAMETER top_k {sampling.top_k}",
        f"PARAMETER top_p {sampling.top_p}",
        f"PARAMETER repeat_penalty {sampling.repetition_penalty}",
    ]
    return "\n".join(lines) + "\n"


def _from_line(gguf_name: str) -> str:
    return f'FROM "./{gguf_name}"'


def _prompt_lines(loaded: LoadedModel) -> list[str]:
    """Newer versions of Ollama pass over TEMPLATE for the GGUF file's chat template, which writes the same prompt."""
    if not loaded.can_chat:
        return ['TEMPLATE """{{ .Prompt }}"""']
    chat = loaded.chat_format
    if chat is None:
        return ["# No TEMPLATE: Ollama chooses one from the chat template in the GGUF file."]
    system = chat.default_system
    # A Modelfile has no way to escape a quote, but a string in its template has.
    in_template = system is not None and ('"' in system or not system.isprintable())
    # Ollama adds the start token even where the template has one, so the first turn leaves it out.
    first = "" if needs_start_token(loaded) else START
    later = "or $index (not $.System)" if in_template else "$index"
    opening = first or "{{ if " + later + " }}" + START + "{{ end }}"
    content = "{{ .Content }}"
    if chat.switch and chat.switch.in_history:
        # A reply that begins with a thought of its own gets no empty one.
        is_plain = 'and (eq .Role "assistant") (ne (printf "%.7s" .Content) "<think>")'
        content = "{{ if " + is_plain + " }}" + chat.switch.off + "{{ end }}" + content
    turns = "{{ range $index, $turn := .Messages }}" + opening + "{{ .Role }}\n" + content + END + "\n{{ end }}"
    if in_template:
        turns = "{{ if not .System }}" + f"{first}system\n{_go_string(system or '')}{END}\n" + "{{ end }}" + turns
    lines = [f'TEMPLATE """{turns}{START}assistant\n{chat.opening()}"""', f'PARAMETER stop "{END}"']
    return lines if system is None or in_template else [*lines, f'SYSTEM """{system}"""']


def _go_string(text: str) -> str:
    escaped = "".join(char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}" for char in text)
    return '{{ "' + escaped + '" }}'
