"""Mail: its subject and its body, without the senders and recipients."""

import email
import email.policy
import mailbox
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from oxmsg import Message

from mindling.errors import MindlingError
from mindling.train.data.convert.documents.markup import read_html


def read_mailbox(path: Path, name: str) -> Iterator[str]:
    with closing(mailbox.mbox(path)) as box:
        yield from (read_mail(box.get_bytes(key), name) for key in box.iterkeys())


def read_mail(content: bytes, name: str) -> str:
    message, text = email.message_from_bytes(content, policy=email.policy.default), ""
    if (body := message.get_body(("plain", "html"))) is not None:
        charset = body.get_content_charset("utf-8")
        try:
            # Mail that says GB2312 mostly uses more, all of which GB18030 has.
            text = str(body.get_payload(decode=True), "gb18030" if charset.startswith("gb") else charset)  # type: ignore[arg-type]
        except (UnicodeError, LookupError):
            raise MindlingError(
                f"{name} is an email that claims to be in {charset}, but cannot be read in that encoding. Save it as "
                "text."
            ) from None
        text = read_html(text) if body.get_content_subtype() == "html" else text
    return f"{message.get('Subject', '')}\n\n{text}"


def read_outlook_mail(path: Path) -> str:
    message = Message.load(str(path))
    return f"{message.subject}\n\n{message.body or read_html(message.html_body or '')}"
