"""`mindling serve`: the OpenAI API, and a chat page."""

import importlib.util
import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from mindling.commands.running import LoadingOptions, sampling_for
from mindling.console import say, shell_command, warn
from mindling.errors import MindlingError
from mindling.model.sampling import Sampling
from mindling.program import parse_flags

EXTRA = ("starlette", "uvicorn")
USUAL_CONTEXT = 4096


@dataclass(frozen=True, kw_only=True)
class Options(LoadingOptions, Sampling):
    """Serve a model: the OpenAI API under /v1, and a chat page at /. The sampling flags are the defaults of both."""

    model: str
    """A run folder, a checkpoint, a model folder or a Hub id."""
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets in other machines that have the key."""
    port: int = 8000
    """The port to listen on. 0 takes any free port."""
    api_key: str | None = None
    """The key for the API and the page, or set $MINDLING_API_KEY to hide it. One is made if --host lets others in."""
    allow_origin: tuple[str, ...] = ()
    """The addresses of web apps that may call the API, or of a proxy in front of it, such as http://localhost:3000."""
    max_context: int | None = None
    """The most tokens in a prompt with its reply. By default the model's context, up to 4096."""
    max_batch: int = 32
    """The most replies that are generated together."""
    max_queue: int = 64
    """The most replies that may wait for a place in the batch."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling serve")
    if (
        options.max_batch < 1
        or options.max_queue < 0
        or (options.max_context or 2) < 2
        or not 0 <= options.port < 65536
    ):
        raise MindlingError(
            "--max_batch must be at least 1, --max_queue at least 0, --max_context at least 2, and --port from 0 to "
            "65535."
        )
    if options.api_key is not None and not options.api_key.strip():
        raise MindlingError("--api_key is empty. Give a key, or leave the flag out.")
    if not is_installed():
        raise MindlingError(f"Serving needs more packages. In Mindling's folder, run `{install_command()}`.")

    import uvicorn

    from mindling.serve.gate import Access, origin_of

    origins = tuple(map(origin_of, options.allow_origin))
    given_key = (options.api_key or os.environ.get("MINDLING_API_KEY", "")).strip()
    with _listening(options.host, options.port) as listener:
        from mindling.serve.app import build_app
        from mindling.serve.description import describe
        from mindling.serve.engine import Engine

        is_private = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        made_key = "" if given_key or is_private else secrets.token_hex(16)
        loaded = options.load(options.model)
        trained = loaded.model.config.max_position_embeddings
        context = min(options.max_context or USUAL_CONTEXT, trained)
        defaults = sampling_for(loaded, options, args)
        # This lets the model write a little, which is best done before the engine has taken its memory.
        description = describe(options.model, loaded, context, defaults)
        with Engine(loaded, context, options.max_batch, options.max_queue, options.cuda_graphs) as engine:
            access = Access(given_key or made_key, options.host, origins)
            app = build_app(description, engine, defaults, access)
            if loaded.can_chat and not engine.can_chat:
                warn("This model's chat template is not ChatML, so it is served as one that continues text.")
            _announce(listener, made_key)
            say(
                f"A prompt and its reply may have {context:,} tokens together. "
                f"Replies made at once: up to {engine.rows}."
            )
            settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1, ws="none")
            server = uvicorn.Server(settings)
            # Cutting off a reply at the end is no fault to report.
            logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
            server.run([listener])


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, EXTRA))


def install_command(python: str = "python") -> str:
    return shell_command([python, "-m", "pip", "install", "-r", "requirements-serve.txt"])


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise MindlingError(f"Cannot listen on {host}, port {port} ({error}). Try another --port or --host.") from None


def _announce(listener: socket.socket, made_key: str) -> None:
    """A key that the user gave is never printed. A browser does not send what follows `#`, so no log holds it."""
    host, port = listener.getsockname()[:2]
    is_everywhere, key = ipaddress.ip_address(host).is_unspecified, f"#key={made_key}" if made_key else ""

    def url(name: str) -> str:
        return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"

    here = url("localhost" if is_everywhere else host)
    lines = [f"The chat page is at {here}/{key} and the API at {here}/v1. Ctrl-C ends it."]
    if is_everywhere:
        lines += [f"From another machine: {url(address)}/{key}" for address in _network_addresses(listener.family)]
    if made_key:
        lines.append(
            f"The key is {made_key}, until the server ends. For a key that stays the same, set MINDLING_API_KEY."
        )
    print(*lines, sep="\n", flush=True)


def _network_addresses(family: socket.AddressFamily) -> list[str]:
    found = [each for card in psutil.net_if_addrs().values() for each in card if each.family == family]
    addresses = [ipaddress.ip_address(each.address) for each in found]
    return [str(each) for each in addresses if not (each.is_loopback or each.is_link_local)]
