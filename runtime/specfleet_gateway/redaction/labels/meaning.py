"""What a label says about its value. A label is a key, a variable, a flag, a heading, or a word in a sentence."""

import re
from collections.abc import Collection, Iterable
from enum import Enum, auto

import re2

MAX_LABEL_CHARS = 64  # Only the end of a longer label is read.


class LabelMeaning(Enum):
    """The most sensitive comes first."""

    PASSWORD = auto()  # A person chose the value, so it may be a word or a phrase.
    SECRET = auto()  # The value is secret however it looks, as under `api_key`.
    TOKEN = auto()  # The value is secret only if it looks random, as under `token`.
    KEY = auto()  # A bare `key` is as often a map's or a list item's, so the value must look very random.
    PERSON = auto()
    NAME = auto()  # The value may be a person's name, or a product's or a file's.
    PLACE = auto()


SECRET_MEANINGS = frozenset({LabelMeaning.PASSWORD, LabelMeaning.SECRET, LabelMeaning.TOKEN, LabelMeaning.KEY})
NAME_MEANINGS = frozenset({LabelMeaning.PERSON, LabelMeaning.NAME, LabelMeaning.PLACE})

# These are matched against the end of a label, after `normalize_label` has split it and put it in lower case.
PASSWORD_WORDS = (
    r"pass ?(?:word|wd|phrase|code)|passwort|kennwort|wachtwoord|mot de passe|contrase[nñ]a|senha|palavra.passe"
    r"|has[lł]o|heslo|l[oö]senord|adgangskode|passord|salasana|jelsz[oó]|[sş]ifre|parola|kata sandi|mật khẩu"
    r"|пароль|κωδικός|סיסמה|كلمة (?:المرور|السر)|पासवर्ड|รหัสผ่าน|密[码碼]|口令|パスワード|暗証番号|비밀번호|암호"
)
_SHORT_PASSWORD_WORDS = r"pwd|pw|psk|mdp|clave|pin"
SECRET_WORDS = (
    r"密[钥鑰]|秘钥|令牌|トークン|キー|토큰|токен|ключ|schl[uü]ssel|cl[eé] (?:d.)?api|(?:chave|clave) (?:d[ae] )?api"
)

# A search for these finds every label that has a secret meaning.
SECRET_CONTEXT_WORDS = (
    rf"{PASSWORD_WORDS}|pass|pwd|pw\b|psk|\bmdp\b|\bclave\b|pin\b"
    rf"|{SECRET_WORDS}|secret|token|key|credential|auth|signature|\bsig\b|(?:seed|recovery) phrase|mnemonic"
)
NAME_CONTEXT_WORDS = (
    r"name|author|customer|client|patient|owner|assignee|recipient|sender|contact|manager|holder"
    r"|city|town|country|location"
)

# These may follow a label's last word and leave its meaning as it is, as in DB_PASSWORD_PROD.
_NEUTRAL_SUFFIXES = (
    r"(?: (?:\d{1,2}|prod|production|staging|dev|test|live|old|new|confirm|confirmation|data|value|plain|plaintext"
    r"|base|b ?64|hex|str|string|field|input|(?:text)?box))*"
)
_PERSON_ROLES = (
    r"author|customer|client|patient|owner|assignee|recipient|sender|contact|manager|(?:card|account|policy)? ?holder"
)

# The first pattern that matches the end of a label decides. None means that the label rules a secret out.
_MEANINGS: list[tuple[str, LabelMeaning | None]] = [
    # A forward pass and an output pin are no passwords, and "forgot password" is a link or a flag.
    (r"\b(?:first|second|next|last|single|forward|backward|render|gpio|input|output|led) (?:pass|pin)", None),
    (r"\b(?:forgot|lost|reset|change|show|hide|has|no|require|invalid|wrong|ask|prompt) pass ?word", None),
    # Passwords.
    (rf"{PASSWORD_WORDS}|\b(?:{_SHORT_PASSWORD_WORDS}|(?:require|store|key|user|ssh)?pass)", LabelMeaning.PASSWORD),
    (r"(?:seed|recovery) phrase|wallet mnemonic", LabelMeaning.PASSWORD),
    # A tool may need these back, and they open nothing.
    (r"(?:page|next|continuation|pagination|cursor|sync|resume|idempotency|public|publishable) (?:token|key)", None),
    (r"\b(?:bos|eos|pad|unk|sep|cls|mask|start|end|stop|image|special) token", None),
    (r"\b(?:cache|sort|primary|partition|row|range|hash|object|s 3|foreign|unique|dedup\w*|routing|lock) key", None),
    # These hold the name of a Kubernetes Secret.
    (r"\b(?:existing|pull|tls) secret", None),
    # Keys and tokens that say what they open, and then those that do not.
    (
        rf"{SECRET_WORDS}|secret|api ?key|(?:secret|access|auth|master|license|encryption|signing) ?key",
        LabelMeaning.SECRET,
    ),
    (r"(?:api|access|auth|bearer|refresh|session|bot|secret) ?token", LabelMeaning.SECRET),
    (r"token|credentials?|\bauth|authorization|signature|\bsig|\bkey|[a-z]{3}key|api ?keys", LabelMeaning.TOKEN),
    # People and places.
    (
        rf"\b(?:first|last|given|family|middle|maiden|sur|fore|legal|employee|guest|{_PERSON_ROLES}) ?name",
        LabelMeaning.PERSON,
    ),
    (r"\b(?:vor|nach)name", LabelMeaning.PERSON),
    (rf"^(?:\w+ )?name|\b(?:{_PERSON_ROLES})", LabelMeaning.NAME),
    (r"\b(?:city|(?:home ?)?town|country|location)(?: name)?", LabelMeaning.PLACE),
]


def _compile_meanings() -> re2.Set:
    """An RE2 set tries all its patterns in one pass, and returns the indices of those that match."""
    patterns = re2.Set.SearchSet()
    for pattern, _ in _MEANINGS:
        patterns.Add(rf"(?:{pattern}){_NEUTRAL_SUFFIXES}$")
    patterns.Compile()
    return patterns


_MEANING_PATTERNS = _compile_meanings()

# A variable's name may end in its owner, as API_KEY_OPENAI does. Some endings name a fact about the secret instead.
_ENDS_WITH_OWNER = re.compile(
    r"(?:^|[ _])(?:PASSWORD|SECRET|TOKEN|API_?KEY)_"
    r"(?!.*(?:ID|HASH|UR[LI]|FILE|PATH|NAME|ARN|VERSION|HASHER|ALGO\w*|EXPIRY)$)[A-Z_]+$"
)

_LIST_OF_CREDENTIALS = re.compile(r"(?i)(?:password|passphrase|key)(s?)\Z")
_WORD_BOUNDARY = re.compile(
    r"(?<=[a-z])(?=[A-Z])"  # api|Key
    r"|(?<=[A-Z])(?=[A-Z][a-z])"  # API|Key
    r"|(?<=[^\W\d])(?=\d)"  # key|2
)
_SEPARATORS = re.compile(r"[\x00-/:-@\[-`{-\x7f]+")  # All of ASCII but its letters and digits.


def normalize_label(label: str) -> str:
    """Returns "x api key" for `X-Api-Key`, `xApiKey` and `X_API_KEY` alike."""
    split_label = _WORD_BOUNDARY.sub(" ", label)
    return _SEPARATORS.sub(" ", split_label).strip().lower()


def meaning_of(label: str) -> LabelMeaning | None:
    label_end = label[-MAX_LABEL_CHARS:]
    matched_indices = _MEANING_PATTERNS.Match(normalize_label(label_end))
    if not matched_indices:
        return LabelMeaning.TOKEN if _ENDS_WITH_OWNER.search(label_end) else None

    _, meaning = _MEANINGS[min(matched_indices)]
    # This reads the label as it was written, in which "key" is a word of its own and `my_key` is not.
    _, _, last_word = label.rpartition(" ")
    if meaning is LabelMeaning.TOKEN and last_word.lower() == "key":
        return LabelMeaning.KEY
    return meaning


def meaning_of_list_items(label: str) -> LabelMeaning | None:
    """Only lists of passwords and of keys count. One of "secrets" or "tokens" usually holds names or words."""
    match = _LIST_OF_CREDENTIALS.search(label[-MAX_LABEL_CHARS:])
    if not match:
        return None
    singular = label[: len(label) - len(match[1])]
    return meaning_of(singular) if names_a_credential(singular) else None


def most_sensitive_label(labels: Iterable[str], meanings: Collection[LabelMeaning]) -> str | None:
    """Picks among the labels of one value. Returns None if none has one of these meanings."""
    ranks = {}
    for label in labels:
        meaning = meaning_of_list_items(label) or meaning_of(label)
        if meaning and meaning in meanings:
            ranks[label] = meaning.value
    return min(ranks, key=ranks.__getitem__, default=None)


def names_a_credential(label: str) -> bool:
    """Whether the label's value is secret however it looks."""
    return meaning_of(label) in (LabelMeaning.PASSWORD, LabelMeaning.SECRET)
