"""`--chat-template`, which takes the place of the checkpoint's template."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from specfleet_api.pod import StartError


def read_chat_template(path_or_source: str) -> str:
    """As in vLLM, the flag is a file's path or the template itself. Only a template has Jinja's tags."""
    if _has_jinja_tag(path_or_source):
        return path_or_source
    try:
        source = Path(path_or_source).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartError(
            f"--chat-template is neither a template nor a file that can be read: {error.strerror}."
        ) from None
    except UnicodeDecodeError:
        raise StartError(f"The chat template in {path_or_source} is not UTF-8 text.") from None

    if Path(path_or_source).suffix == ".json" or not _has_jinja_tag(source):
        raise StartError(f"{path_or_source} is not a chat template. Give --chat-template a file that holds only Jinja.")
    return source


def override_chat_template(hf_tokenizer: Any, source: str) -> None:
    """A template that does not compile stops the start, since it would refuse every chat."""
    hf_tokenizer.chat_template = source
    # A template may refuse this chat and still serve others.
    with suppress(jinja2.TemplateError, TypeError, ValueError, LookupError):
        try:
            hf_tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"--chat-template is not valid Jinja, on line {error.lineno}: {error.message}") from None


def _has_jinja_tag(text: str) -> bool:
    return "{{" in text or "{%" in text
