"""Personal data that has a form of its own: addresses of email, and numbers of phones, cards, accounts and people."""

import re
from collections.abc import Callable, Iterator

import phonenumbers
from stdnum import luhn, numdb, verhoeff
from stdnum.br import cpf
from stdnum.es import dni, nie
from stdnum.fr import nir
from stdnum.iso7064 import mod_11_2, mod_97_10
from stdnum.it import codicefiscale

from specfleet_gateway.redaction.findings import Kind
from specfleet_gateway.redaction.rules import LETTER, Candidate, Check, Rule

_ISSUERS = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:5[0678]|6\d|0604)\d{8,17}|(?:5[1-5]|2[2-7]|8[12])\d{14}|3\d{13,18}|(?:1800|2131)\d{11}"
)
_NORTH_AMERICAN = re.compile(r"(?:1|001)?[2-9]\d\d[2-9]\d{6}")
_LIMITS = {str(2**bits + step) for bits in (31, 32, 33) for step in (-2, -1, 0, 1)}  # they look like phones
_EXTENSION = r"(?: ?(?:x|ext\.? ?)\d{1,6})?"
_DATE = re.compile(r"\d\d?([./-])\d\d?\1(?:19|20)\d\d\b|(?:19|20)\d\d([./-])\d\d?\2\d\d?\b|\d{4} ?- ?(?:19|20)\d\d$")
_FILE_TYPES = ("png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "service")  # as in logo@2x.png

# Words that say what a number is when its form does not.
_CARD_WORDS = re.compile(r"(?i)card|visa|amex|maestro")
_PHONE_WORDS = re.compile(
    r"(?i)phone|mobile|whatsapp|(?<![a-z])(?:tel|cell|fax|sms|call(?:ed|ing)?|dial|ring|text|reach(?:ed)?|contact)(?![a-z])"
)
_OTHER_NUMBER = re.compile(r"(?i)(?:size\w*|bytes|count|total|order|invoice|[\W_]id)\W{1,3}$|\w[#/-]$|[$\u20ac\xa3]$")
_ID_WORDS = re.compile(
    r"(?i)social.(?:security|insurance)|national.?id|tax.?(?:payer.)?id|identity|id.(?:card|number)|passport|aadhaa?r"
    r"|personnummer|steuer|(?<![a-z])(?:ssn|sin|i?tin|bsn|pesel|cpf|nir)(?![a-z])"
)


def digits_of(value: str) -> str:
    return re.sub(r"\D", "", value)


def _compact(value: str) -> str:
    return re.sub(r"[\W_]", "", value).upper()


def _alone(candidate: Candidate) -> bool:
    """Not the fraction of a decimal, nor a piece of a version or an identifier."""
    return not re.search(r"\d[.-]$|[0-9a-f]{4}-$", candidate.before[-5:]) and not re.match(r"[.-]\d", candidate.after)


def _starts(value: str) -> Iterator[str]:
    """Longest first, since a match may have run on into the next number or word."""
    return (value[: group.end()] for group in reversed(list(re.finditer(r"[^\W_]+", value))))


def _email(candidate: Candidate) -> bool:
    remote = candidate.value.startswith("git@")
    return not remote and candidate.value.rpartition(".")[2] not in _FILE_TYPES


def _card(candidate: Candidate) -> int:
    if re.search(r"\d\.$|[0-9a-f]{4}-$|\+$", candidate.before[-5:]):
        return 0
    for start in _starts(candidate.value):
        digits = digits_of(start)
        issued = _ISSUERS.fullmatch(digits) or _CARD_WORDS.search(candidate.before)
        if 12 <= len(digits) <= 19 and issued and luhn.is_valid(digits):
            return len(start)
    return 0


def _iban(candidate: Candidate) -> int:
    if not (layout := numdb.get("iban").info(candidate.value[:2].upper())[0][1].get("bban")):
        return 0
    length = 4 + sum(map(int, re.findall(r"\d+", layout)))
    for start in _starts(candidate.value):
        if len(iban := _compact(start)) == length and mod_97_10.is_valid(iban[4:] + iban[:4]):
            return len(start)
    return 0


def _international(candidate: Candidate) -> int:
    if candidate.before[-1:].isdigit() or re.match(r"\+ \d{4}|\+\d+\.\d{1,8}$", candidate.value):  # a sum, or a decimal
        return 0
    starts = [start for start in _starts(candidate.value) if 8 <= len(digits_of(start.partition("x")[0])) <= 16]
    # Where several lengths could be meant, the country's own plan decides.
    possible = (start for start in starts if phonenumbers.is_possible_number_string(start, None))
    return len(next(possible, starts[0]) if len(starts) > 1 else "".join(starts))


def _national(candidate: Candidate) -> int:
    if not _alone(candidate) or _DATE.match(candidate.value):
        return 0
    named = _PHONE_WORDS.search(candidate.before[-32:])
    if not named and candidate.value.isdigit() and _OTHER_NUMBER.search(candidate.before):
        return 0
    if not named and not re.match(r"[(0]|.{0,3}\d{3}", candidate.value):  # quickly past lists of small numbers
        return 0
    for start in _starts(candidate.value):
        if _dialled(re.split("[xe]", start)[0].strip(), bool(named)):
            return len(start)
    return 0


def _dialled(number: str, named: bool) -> bool:
    digits = digits_of(number)
    if not 7 <= len(digits) <= 14 or number.count("(") != number.count(")"):
        return False
    if number.count(".") == 1 and digits == number.replace(".", ""):  # a decimal
        return named and len(digits) == 8
    if number.count(".") == 3 and max(map(len, number.split("."))) <= 3:  # an IP address
        return False
    if re.fullmatch(r"(?:(?:00)?1[ .-]?)?(?:\(\d{3}\)[ -]?\d{3}[ .-]?|\d{3}[.-]\d{3}[.-])\d{4}", number):
        return True
    if len(set(digits)) < 3 or digits in _LIMITS or digits in "01234567890" or digits.endswith("00000"):
        return False
    groups = re.findall(r"\d+", number)
    if named or (digits[0] == "0" and digits[:3] != "000" and len(digits) >= 9 and min(map(len, groups)) > 1):
        return True
    if re.fullmatch(r"[2-9]\d\d(?: \d{3} \d{3}|(?: \d\d){3})|[2-9]\d \d{3} \d\d \d\d|[6-9]\d{4}[ -]\d{5}", number):
        return digits[-3:] != "000"  # where no 0 is dialled first, as in Spain, Poland and India
    if number[0] == "(" and len(digits) >= 8 and len(groups) > 1:
        return len(groups[0]) <= 3 and len(groups[-1]) >= 3
    return bool(_NORTH_AMERICAN.fullmatch(digits)) and len(groups[-1]) >= 4


def _id(valid: Callable[[str], object] = lambda _: True) -> Check:
    return lambda candidate: _alone(candidate) and bool(valid(_compact(candidate.value)))


def _named_id(candidate: Candidate) -> bool:
    return bool(_ID_WORDS.search(candidate.before)) and _alone(candidate) and not _DATE.match(candidate.value)


_NATIONAL_IDS: dict[str, tuple[str, Check]] = {
    "United States": (r"\d{3}-\d\d-\d{4}|\d{3} \d\d \d{4}", _id(lambda ssn: not ssn.startswith("000"))),
    "United Kingdom": (r"[A-CEGHJ-PR-TW-Z][A-CEGHJ-NPR-TW-Z] ?\d\d ?\d\d ?\d\d ?[A-D]", _id()),
    "Canada": (r"[1-79]\d\d[ -]\d{3}[ -]\d{3}", _id(luhn.is_valid)),
    "Spain": (r"(?:\d|[XYZ]-?)\d{7}-?[A-Z]", _id(lambda number: dni.is_valid(number) or nie.is_valid(number))),
    "Italy": (r"[A-Z]{6}[\dL-V]{2}[A-Z][\dL-V]{2}[A-Z][\dL-V]{3}[A-Z]", _id(codicefiscale.is_valid)),
    "France": (r"[12] ?\d\d ?\d\d ?\d[\dAB] ?\d{3} ?\d{3} ?\d\d", _id(nir.is_valid)),
    "Brazil": (r"\d{3}\.\d{3}\.\d{3}-\d\d|\d{11}", _id(cpf.is_valid)),
    "Sweden": (r"(?:19|20)?\d\d[01]\d[0-3]\d[-+]\d{4}", _id(lambda number: luhn.is_valid(number[-10:]))),
    "India": (r"[2-9]\d{3}[ -]?\d{4}[ -]?\d{4}", _id(verhoeff.is_valid)),
    "China": (r"[1-9]\d{5}(?:19|20)\d{9}[\dXx]", _id(mod_11_2.is_valid)),
    "Any that is named": (r"[A-Z]{0,2}\d(?:[ .-]?\d){6,17}[A-Z]?", _named_id),
}

# Of two findings of one length, the earlier here wins.
PERSONAL = (
    Rule(
        Kind.EMAIL,
        rf"[{LETTER}\d](?:[{LETTER}\d_.%+-]|'[{LETTER}])*@(?:[{LETTER}\d-]+\.)+(?:xn--[a-z\d-]+|[{LETTER}]{{2,}})",
        _email,
    ),
    Rule(Kind.IBAN, r"\b[A-Za-z]{2}\d\d(?:[ -]?[A-Za-z\d]){11,30}\b", _iban, numeric=True),
    Rule(Kind.CARD, r"\b\d{4}(?:[\s.-]{0,2}\d{4,6}){2,3}(?:[ .-]?\d{1,3})?\b", _card, numeric=True),
    *(Rule(Kind.NATIONAL_ID, rf"\b(?:{form})\b", check, numeric=True) for form, check in _NATIONAL_IDS.values()),
    Rule(Kind.PHONE, rf"(?:\(\+|\+ ?\(?)[1-9](?:[ ().-]{{0,3}}\d){{7,15}}{_EXTENSION}", _international, numeric=True),
    Rule(Kind.PHONE, rf"(?:\(|\b)\d(?:(?:\)[ .-]?| ?\(|[ ./-])?\d){{6,13}}{_EXTENSION}\b", _national, numeric=True),
)
