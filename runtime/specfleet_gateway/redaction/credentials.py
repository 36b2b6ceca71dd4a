"""Secrets: known by their issuer's format, or by the place in which they stand."""

import itertools
import re

from specfleet_gateway.redaction.findings import Kind
from specfleet_gateway.redaction.rules import Candidate, Rule

_ISSUED = {
    "AWS": r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}|ABSK[A-Za-z0-9+/]{60,}=*",
    "Google": r"AIza[\w-]{35}|ya29\.[\w.-]{20,}[\w-]|GOCSPX-[\w-]{24,}|1//0[\w-]{40,}",
    "Azure": r"[\w~.]{3}\dQ~[\w~.-]{31,34}",
    "Alibaba": r"LTAI[A-Za-z0-9]{12,24}",
    "DigitalOcean": r"do[opr]_v1_[a-f0-9]{64}",
    "GitHub": r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{40,}",
    "GitLab": r"gl(?:pat|dt|rt|ptt|cbt|oas)-[\w-]{20,}(?:\.[a-z0-9]{2}\.[a-z0-9]{9})?",
    "Slack": r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{16,}",
    "Stripe": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{24,}=*",
    "OpenAI, Anthropic": r"sk-(?:proj|svcacct|admin|ant|or)-[\w-]{20,}|sk-[A-Za-z0-9]{20,}",
    "Hugging Face, Groq, Replicate, xAI": r"(?:hf_|gsk_|r8_|xai-|pplx-)[A-Za-z0-9]{30,}|nvapi-[\w-]{40,}",
    "Package registries": r"npm_[A-Za-z0-9]{36,}|pypi-Ag[\w-]{40,}|dckr_pat_[\w-]{24,}|rubygems_[a-f0-9]{48}",
    "SendGrid, Twilio, Mailgun": r"SG\.[\w-]{20,}\.[\w-]{40,}|SK[a-f0-9]{32}|key-[a-f0-9]{32}",
    "Shopify, Square": r"shp(?:at|ca|pa|ss)_[a-fA-F0-9]{32}|sq0(?:atp|csp)-[\w-]{22,}",
    "Vault, Databricks, Grafana": r"hv[sbr]\.[\w-]{24,}|dapi[a-f0-9]{32}|gl(?:sa|c)_[\w+/]{32,}=*",
    "Atlassian, Linear, Notion": r"ATATT3[\w=-]{40,}|lin_api_[A-Za-z0-9]{40}|ntn_[A-Za-z0-9]{40,}",
    "Telegram": r"(?:bot)?\d{8,10}:AA[\w-]{33}",
    "age": r"AGE-SECRET-KEY-1[A-Z0-9]{58}",
    "JSON Web Tokens": r"eyJ[\w-]{8,}\.[\w-]*\.[\w-]*(?:\.[\w-]+\.[\w-]+)?",
}
_BEGIN, _END = (rf"-{{4,5}} ?{word} [A-Z0-9 ]{{0,30}}PRIVATE KEY(?: BLOCK)? ?-{{4,5}}" for word in ("BEGIN", "END"))
_BASE64_LINES = r"(?:\s*[A-Za-z0-9+/=]{16,})+"

_PASSWORD = r"pass(?:word|wd|phrase|code)|passwort|pwd|\bpw|[_.-]pass"
_BEFORE_PASSWORD = (
    r"""\bpass["']?[:=] ?|identified by |password (?:(?:for|of|on) (?:\S+ ){0,3}?\S+(?: is|:) |is now )"""
)
_TOKEN = r"secret|token|key|credentials?|auth|signature|\bsig|secret_key_base"
_IS = r"""["'`*\]]{0,2}[ \t]{0,8}(?::=|=>|[:=>]|: ?str ?=|[ \t](?:is|was|to):?[ \t])\*{0,2}[ \t]{0,8}"""
_VALUE = r"""(?:b?"([^"\n]{4,256})"|b?'([^'\n]{4,256})'|`([^`\n]{4,256})`|([^\s"'`<>=][^\s"'`<]{3,}))"""

# What people write where a secret would go.
_STAND_IN = re.compile(
    r"^(?:\$\{[\w:.-]+\}|\$\([a-z]+(?: .*)?\)?|\$[A-Z_]+|<[\w -]+>|\{[\w.\[\]]*\}|%(?:\(\w+\))?s|%\w+%|\[\w+\])$"
    r"|^\$?\{\{$|^\$?\{\{.*\}\}$|\*{4}|\.\.$|^\*+$|(?i:x{5}|^your[_ -]|example"
    r"|^(?:pass(?:word|wd)?|pwd|secret|none|null|true|false|string|required|redacted)$)"
)
_CODE = re.compile(
    r"[A-Za-z_][a-z_.]*[a-z_]{3}[(\[].*|[A-Za-z_.]{3,}[(\[][\w.,]*[)\]]*|[a-z_]\w*(?:\.[A-Za-z_][A-Za-z_]+\d*)+(?:[()\[].*)?"
)
_WORDS = re.compile(r"[(\[{]*[A-Za-z_/-]+[.,:;?)\]}]*")
_NEXT_FIELD = re.compile(r"[&;,][\w-]+=|[,;]$|\.$")


def _random(value: str) -> bool:
    """Words and identifiers seldom change between letters and digits, or to capitals."""
    changes = sum(
        (a.islower() and b.isupper()) or (a.isdigit() != b.isdigit() and (a + b).isalnum())
        for a, b in itertools.pairwise(value[:64])
    )
    return changes >= max(3, min(len(value), 64) / 7) and not re.fullmatch(r"[a-z]*(?:[A-Z][a-z]{2,}){2,}", value[:64])


def _quoted(candidate: Candidate) -> bool:
    return candidate.before.endswith(('"', "'", "`"))


def _bare(candidate: Candidate) -> str:
    """Without quotes, a value runs on into whatever follows it in a sentence or a query."""
    if candidate.before.endswith(">") and not candidate.before.endswith("=>") and candidate.after != "</":
        return ""  # after a tag that is never closed, as in <password>@host
    return candidate.value if _quoted(candidate) else _NEXT_FIELD.split(candidate.value, 1)[0]


def _password(candidate: Candidate) -> int:
    value = _bare(candidate)
    if len(value) < 4 or _STAND_IN.search(value[:64]):
        return 0
    if _quoted(candidate):  # the quote may have closed a string, as in: input("Password: ") + "..."
        return 0 if value[0] in " ),+" and " " in value else len(value)
    if re.search(r"[A-Z]=$|--\w+[ =]$", candidate.before) or (_random(value) and value.isalnum()):
        return 0 if _CODE.fullmatch(value[:64]) or value[0] in "/-" else len(value)
    return 0 if len(value) < 6 or _CODE.fullmatch(value[:64]) or _WORDS.fullmatch(value[:64]) else len(value)


def _after_the_word(candidate: Candidate) -> int:
    """With no colon or verb between, what follows "password" is mostly the rest of a sentence."""
    odd = re.search(r"\d", candidate.value) and re.search(r"[A-Za-z]", candidate.value)
    return _password(candidate) if odd or re.search(r"""(?i)(?:--|with )password ["']?$""", candidate.before) else 0


def _token(candidate: Candidate) -> int:
    value = _bare(candidate).rstrip(")]}")
    opaque = len(value) >= 12 and re.fullmatch(r"[\w.~+/=:%!@#$^&*-]+", value) and _random(value)
    return len(value) if opaque else _password(candidate) if _names_a_secret(candidate) else 0


def _names_a_secret(candidate: Candidate) -> bool:
    """Under such a name even a value that a person chose is one."""
    return bool(re.search(r"""(?i)(?:_secret|secret_?key|api[_-]?key)["']? ?[:=] ?["']?$""", candidate.before))


def _in_url(candidate: Candidate) -> bool:
    return not _STAND_IN.search(candidate.value[:64]) and not re.match(r"\d{2,5}\?\w+=", candidate.value)  # or a port


def _aws_secret(candidate: Candidate) -> bool:
    value = candidate.value
    alone = not re.search(r"[\w/+-]$", candidate.before) and not re.match(r"[\w/+=-]", candidate.after)
    return (
        alone
        and len(value) == 40
        and sum(map(str.isupper, value)) > 7 < sum(map(str.islower, value))
        and _random(value)
    )


# Searched as written too, since a password's own `/` or space is escaped there.
IN_URL = Rule(Kind.SECRET, r"""://[^\s/:"<>\\]*:([^\s/"<>\\]+)@[\w\[]""", _in_url)

SECRETS = (
    Rule(Kind.SECRET, rf"(?:\b|_)({'|'.join(_ISSUED.values())})"),
    # A key that was cut short has no last line.
    Rule(Kind.SECRET, rf"{_BEGIN}(?:(?:[^-]|-{{1,3}}[^-])*{_END}|(?:\s*[\w-]+: .*){{0,4}}{_BASE64_LINES})"),
    Rule(
        Kind.SECRET,
        rf"Private-Lines: \d+\s+({_BASE64_LINES})"
        r"|(?:hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})"
        r"""|(?i:authorization)["']?[:=] ?["']?(?i:basic|bearer|token) ([\w.~+/-]{8,}=*)""",
        lambda candidate: not re.fullmatch(r"[a-z_.-]{,20}|[A-Z_]{,30}", candidate.value),
    ),
    Rule(Kind.SECRET, r"(?i:bearer|basic|token|key|secret) ([\w.~+/-]{15,}[\w+/]=*)", lambda c: _random(c.value)),
    Rule(Kind.SECRET, r"[A-Za-z0-9+/]{40,}", _aws_secret),
    IN_URL,
    Rule(Kind.SECRET, r"""curl [^\n]{0,40}?(?:-u|--user) ["']?[\w.@-]+:([^\s"']{4,})""", _in_url),
    Rule(Kind.SECRET, rf"(?i:(?:{_PASSWORD}){_IS}|{_BEFORE_PASSWORD}){_VALUE}", _password),
    Rule(Kind.SECRET, rf"(?i:password) {_VALUE}", _after_the_word),
    Rule(Kind.SECRET, rf"(?i:(?:{_TOKEN}){_IS}){_VALUE}", _token),
)
