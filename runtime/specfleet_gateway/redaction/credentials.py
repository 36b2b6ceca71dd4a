"""Secrets: private keys, and whatever is known by its name or by the place in which it stands."""

import itertools
import re

from specfleet_gateway.redaction.findings import Kind
from specfleet_gateway.redaction.issuers import ISSUED
from specfleet_gateway.redaction.rules import LETTER, Candidate, Rule

_BEGIN, _END = (rf"-{{4,5}} ?{word} [A-Z0-9 ]{{0,30}}PRIVATE KEY(?: BLOCK)? ?-{{4,5}}" for word in ("BEGIN", "END"))
_BASE64_LINES = r"(?:[\s>#]*[A-Za-z0-9+/=]{16,})+"  # perhaps in a quotation or a comment

_WHICH = r"(?:[_.-]?(?:\d{1,2}|prod(?:uction)?|staging|dev|test|old|new|confirm(?:ation)?|data))?"
_PASSWORD = rf"(?:pass(?:word|wd|phrase|code)|passwort|contrase.a|\bsenha|mot de passe|pwd|\bpw|[_.-]pass){_WHICH}"
_BEFORE_PASSWORD = (
    r"""\bpass["']?[:=] ?|identified by |password (?:(?:for|of|on) (?:\S+ ){0,3}?\S+(?: is|:) |is now )"""
)
_TOKEN = rf"(?:secret|token|key|credentials?|auth(?:orization)?|signature|\bsig|secret_key_base){_WHICH}"
_NOT_SECRET = re.compile(r"(?i)(?:page|next|continuation|idempotency|public)[_ -]?(?:token|key)\W{1,5}$")
_IS = (
    r"""(?:["'`*\]]{0,2}[ \t]*(?::=|=>|[:=>]|: ?str ?=|[ \t](?:is|was|to):?[ \t])\*{0,2}"""
    r"""|["']?[,:]?\s*\{?["']?\bvalue["']? ?[:=])[ \t]*"""  # a name and a value, as in a pod's `env`
)
# A rejected value is searched again for names. With few separators in each, no text is read more than a few times.
_RUN = r"""[^\s"'`<=:>(]*"""
_UNQUOTED = rf"""[^\s"'`<>=][^\s"'`<]{{3}}{_RUN}(?:[=:>(]{_RUN}){{0,8}}"""
_VALUE = rf"""(?:b?"([^"\n]{{4,}})"|b?'([^'\n]{{4,}})'|`([^`\n]{{4,}})`|({_UNQUOTED}))"""
_NEAR = r"(?:(?i:password)(?:'s | |\(|:(?: [|>]-?)?\r?\n *)|PASSWORD[\"'], ?)"
# A whole line of a .env, YAML or properties file. Google writes its passwords for apps in four groups.
_SETTING = (
    rf"(?m)^[ \t-]*(?:export )?[\w.-]*(?:(?i:{_PASSWORD}|_secret|secret_key|api_?key)|SECRET|_TOKEN)(?:=|: +)"
    r"""([a-z]{4}(?: [a-z]{4}){3}|[^\s"'`]\S{5,})(?: +#.*| *\r?)$"""
)
# Unindented and with no underscore in its value, as a program's lines seldom are.
_INI_SETTING = rf"(?m)^[\w.-]*(?i:{_PASSWORD}) += +([A-Za-z0-9]{{4,}}) *\r?$"
# Several words with no quotes, where something else marks their end: a line's, a connection string's `;`, or a tag.
_WORD = rf"[\w{LETTER}][\w{LETTER}!?@%&*+.-]*"
_PHRASE = rf"({_WORD}(?: {_WORD}){{1,23}})"
_PHRASE_SETTING = (
    rf"(?im)^[ \t-]*(?:(?:export|my|the|new|admin|root|wi-?fi) )?[\w.-]*{_PASSWORD}(?:=|: +| += +){_PHRASE}"
    r"(?: +#.*| *\r?)$"
    rf"""|; ?(?:password|pwd)={_PHRASE}(?:[;"']|\r?$)|<[\w:.-]*{_PASSWORD}>{_PHRASE}</"""
)
_ARGUMENT = r"""["']?([^\s"']{4,})"""

# What people write where a secret would go.
_STAND_IN = re.compile(
    r"^(?:\$\{[\w:.-]+\}|\$\([a-z]+(?: .*)?\)?|\$[A-Z_]+|<[\w -]+>|\{[\w.\[\]]*\}|%(?:\(\w+\))?s|%\w+%|\[\w+\])$"
    r"|^\$?\{\{$|^\$?\{\{.*\}\}$|\*{4}|\.\.$|^\*+$|^(?:/[A-Z]?[a-z]+/|[A-Z]:\\)|"
    r"(?i:x{5}|^your[_ -]|example$"
    r"|^(?:pass(?:word|wd)?|pwd|secret(?:str)?|none|null|true|false|string|required|optional|redacted)$)"
)
_CODE = re.compile(
    r"[A-Za-z_][a-z_.]*[a-z_]{3}[(\[].*|[A-Za-z_.]{3,}[(\[][\w.,]*[)\]]*|[a-z_]+\[[\d:-]+\]"
    r"|\(?[a-z_]\w*(?:\.[A-Za-z_][A-Za-z_]+\d*)+(?:[()\[].*)?"
)
_NAMES_A_PASSWORD = re.compile(rf"(?i){_PASSWORD}$")
_WORDS = re.compile(r"[(\[{]*[A-Za-z_/-]+[.,:;?)\]}]*")
_PROSE = re.compile(
    r"(?i)\.$|(?:^| )(?:an?|the|your?|this|that|it|of|to|for|in|on|at|from|with|as|and|or|if|not?|too|is|are|was|be|has"
    r"|must|should|will|can|see|await|pass\w+|str|string|optional|required|characters|invalid|incorrect|failed)(?: |$)"
)
_PORT = re.compile(r"\d{2,5}(?:/|\?\w+=)|\$?\{\w+\}/|\$\w+/")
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
        return 0 if _CODE.fullmatch(value[:64]) or value[0] == "-" else len(value)
    return 0 if len(value) < 6 or _CODE.fullmatch(value[:64]) or _WORDS.fullmatch(value[:64]) else len(value)


def _after_the_word(candidate: Candidate) -> int:
    """With no colon or verb between, what follows "password" is mostly the rest of a sentence."""
    odd = re.search(r"\d", candidate.value) and re.search(r"[A-Za-z]", candidate.value) and candidate.value[-1] != ":"
    return _password(candidate) if odd or re.search(r"""(?i)(?:--|with )password ["']?$""", candidate.before) else 0


def _setting(candidate: Candidate) -> bool:
    """Here even a plain word is a value, unless the line is one of a program."""
    value = candidate.value
    return not (_STAND_IN.search(value[:64]) or _CODE.fullmatch(value[:64]) or value[-1] in ",;([{")


def _phrase(candidate: Candidate) -> bool:
    """After a colon or a spaced `=` there may as well be a description, an error or a line of a program."""
    if candidate.before.endswith(("PGPASSWORD=", "MYSQL_PWD=")):  # a command follows the first word
        return False
    return not _STAND_IN.search(candidate.value[:64]) and not (
        candidate.before.endswith(" ") and _PROSE.search(candidate.value)
    )


def is_password(name: str, value: str) -> bool:
    """Of a field whose ends are known, so that it may hold quotes and line breaks."""
    return len(value) >= 4 and bool(_NAMES_A_PASSWORD.search(name[-32:])) and not _STAND_IN.search(value[:64])


def _token(candidate: Candidate) -> int:
    if _NOT_SECRET.search(candidate.before):  # a tool may need it back
        return 0
    value = _bare(candidate).rstrip(")]}")
    opaque = len(value) >= 12 and re.fullmatch(r"[\w.~+/=:%!@#$^&*-]+", value) and _random(value)
    return len(value) if opaque else _password(candidate) if _names_a_secret(candidate) else 0


def _names_a_secret(candidate: Candidate) -> bool:
    """Under such a name even a value that a person chose is one."""
    return bool(re.search(r"""(?i)(?:_secret|secret_?key|api[_-]?key)["']? ?[:=] ?["']?$""", candidate.before))


def _in_url(candidate: Candidate) -> bool:
    return not _STAND_IN.search(candidate.value[:64]) and not _PORT.match(candidate.value)


def _aws_secret(candidate: Candidate) -> bool:
    value = candidate.value
    alone = not re.search(r"[\w/+-]$", candidate.before) and not re.match(r"[\w/+=-]", candidate.after)
    return (
        alone
        and len(value) == 40
        and sum(map(str.isupper, value)) > 7 < sum(map(str.islower, value))
        and _random(value)
    )


_IN_URL = Rule(Kind.SECRET, r"""://[^\s/:"<>\\\[]*:([^\s/"<>\\]+|[^\s:@"<>\\]+)@[\w\[]""", _in_url)
# Searched before escapes are undone too, since a password's own space or quote would then end it.
AS_WRITTEN = (_IN_URL, Rule(Kind.SECRET, rf"""(?i:{_PASSWORD}{_IS})"((?:[^"\\\n]|\\.){{4,}})["]""", _password))

SECRETS = (
    *ISSUED,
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
    _IN_URL,
    Rule(Kind.SECRET, r"://([\w-]{20,})@", lambda c: _random(c.value)),
    Rule(Kind.SECRET, r"""\w:([^\s:"']{4,})@(?:tcp|unix)\(""", _in_url),  # Go's MySQL driver
    Rule(Kind.SECRET, r"""(?i:cookie)["']?: ?["']?([\w.-]+=[^\r\n"']{12,})"""),
    Rule(Kind.SECRET, rf"""curl (?:[^\n]|\\\r?\n)*?(?:-u|--user) ["']?[\w.@-]+:{_ARGUMENT}""", _in_url),
    Rule(Kind.SECRET, rf"(?:mysql(?:dump|admin)? (?:-\S+ (?:\w\S* )?){{0,4}}-p|sshpass -p ?){_ARGUMENT}", _in_url),
    Rule(Kind.SECRET, rf"{_SETTING}|{_INI_SETTING}", _setting),
    Rule(Kind.SECRET, _PHRASE_SETTING, _phrase),
    Rule(Kind.SECRET, r"""(?:[;&?]|=[\w.-]+ )(?i:password|pwd)=([^\s;&?"'<]{4,})""", _setting),  # a connection string
    Rule(Kind.SECRET, rf"(?i:{_PASSWORD}{_IS}|{_BEFORE_PASSWORD}){_VALUE}", _password),
    Rule(Kind.SECRET, rf"{_NEAR}{_VALUE}", _after_the_word),
    Rule(Kind.SECRET, rf"(?i:{_TOKEN}{_IS}){_VALUE}", _token),
)
