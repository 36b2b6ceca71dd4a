"""A coding assistant: each prompt asks for a small Python function."""

import random

from learning_bench.tasks.words import options

# Each kind of input comes with ways to narrow it down, and with results that can be asked of it.
INPUTS = {
    "a list of {numbers}": (
        options("""are even; are negative; are above {n}; are multiples of {n}; appear only once; are prime;
        lie between {n} and {big}; are larger than the one before; stand at odd positions; end in the digit {digit}"""),
        options("""their sum; their median; the {n} largest; their product; the gap between the extremes; their squares;
        their indices; their running totals; the most common one; their standard deviation; them in reverse order"""),
    ),
    "a list of {strings}": (
        options("""start with '{letter}'; are longer than {n} characters; contain a digit; are palindromes;
        have no vowels; are in upper case; occur twice; do not contain '{letter}'; end with a space"""),
        options("""the longest; their initials; them joined by commas; a count of each; them sorted by length;
        them grouped by first letter; their common prefix; their average length; each one reversed"""),
    ),
    "a list of dictionaries that describe {things}": (
        options("""have a '{key}' above {big}; lack a '{key}'; are marked active; share a name; were added this year;
        have a '{key}' of zero; have a name that starts with '{letter}'"""),
        options("""their names; their total '{key}'; them sorted by '{key}'; a JSON string of them; the newest;
        a dictionary of them by id; them in pages of {n}; a table of them as text"""),
    ),
    "the path of a file of {strings}, one to a line": (
        options("""are not blank; do not start with '#'; contain '{letter}'; have over {n} words; are duplicates"""),
        options("""how many there are; the last {n}; their line numbers; a random one; the set of their words"""),
    ),
}
NUMBERS = options("integers; prices; temperatures; exam scores; ages; distances; page counts; balances; lap times")
STRINGS = options("words; user names; file names; cities; email addresses; product codes; titles; tags; log messages")
THINGS = options("users; invoices; books; servers; parcels; players; recipes; cars; courses; plants; jobs; rooms")
KEYS = options("price; score; size; weight; rating; stock; age; priority; duration; level")
OPENINGS = options("Write a Python function that; I need a function in Python that; Show me Python code that")
WISHES = options("""Add a docstring.; Use type hints.; Handle empty input.; Do not import anything.; Give an example.;
    Use a comprehension.; Raise ValueError on bad input.; Comment each step.; Add two tests.; Use a plain loop.""")


def prompt(rng: random.Random) -> str:
    argument = rng.choice(list(INPUTS))
    filters, results = INPUTS[argument]
    request = f"takes {argument}, keeps those that {rng.choice(filters)}, and returns {rng.choice(results)}."
    return " ".join([rng.choice(OPENINGS), request, *rng.sample(WISHES, rng.randint(0, 2))]).format(
        numbers=rng.choice(NUMBERS),
        strings=rng.choice(STRINGS),
        things=rng.choice(THINGS),
        key=rng.choice(KEYS),
        n=rng.randint(2, 12),
        big=rng.randint(20, 500),
        digit=rng.randint(0, 9),
        letter=rng.choice("abcdemprst"),
    )
