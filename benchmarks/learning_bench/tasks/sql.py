"""An analyst's assistant: each prompt has a table and a question, to be answered with a query."""

import random

from learning_bench.tasks.words import options

# A table's name, its columns of text, its columns of numbers, and its column of dates.
TABLES = [
    entry.split("|")
    for entry in options("""orders|customer country status channel|total discount quantity|placed_at;
    employees|name department title office|salary bonus age|hired_on; flights|airline origin destination gate|delay
    seats fare|departs_at; books|title author genre publisher|pages price rating|published_on; patients|name ward
    doctor diagnosis|age weight bill|admitted_on; songs|title artist album label|plays seconds likes|released_on;
    houses|street city agent style|price rooms area|listed_on; matches|team stadium referee league|goals fouls
    attendance|played_on; loans|borrower branch purpose grade|amount rate months|opened_on; readings|sensor site unit
    vendor|temperature humidity battery|taken_at; students|name school major advisor|score credits absences|enrolled_on;
    tickets|assignee queue priority product|replies hours cost|created_at; rides|driver zone vehicle payment|distance
    tip minutes|started_at; recipes|name cuisine chef course|calories servings votes|added_on; shipments|carrier port
    cargo vessel|tons containers fee|sailed_on; films|title director studio language|budget revenue runtime|premiere;
    visits|page browser referrer device|clicks duration bytes|seen_at; harvests|farm crop region soil|acres yield
    rainfall|picked_on; claims|holder policy adjuster cause|payout premium excess|filed_on; repairs|mechanic make
    model part|mileage labor price|finished_on; donations|donor campaign method state|amount pledge fee|received_on;
    bookings|guest hotel room source|nights guests rate|check_in; builds|branch author runner result|seconds tests
    warnings|queued_at; animals|name species keeper habitat|weight height meals|born_on""")
]
QUESTIONS = options("""What is the {measure} {number} for each {text}?; Which {text} has the highest {number}?;
    List the {n} rows with the lowest {number}; How many different values of {text} are there?;
    Show each {text} whose {measure} {number} is above {big}; Find the {measure} {number} by month;
    Which rows have a {number} above the average?; Count the rows for each pair of {text} and {other};
    Find the second largest {number}; Rank each {text} by {number} within its {other};
    Which values of {text} appear more than {n} times?; What share of all {number} does each {text} have?;
    Show the latest row for each {text}; Give a running total of {number} in order of date;
    Delete the rows that have no {text}; Raise {number} by {n} percent; Compare {number} with that of the year before;
    Which {text} has never had a {number} below {n}?; Put {number} into three bands and count each""")
CONDITIONS = options("""Use only {year}.; Leave out rows with no {other}.; Sort by {other}.; Round to two decimals.;
    Look at the last {n} days.; Keep only rows where {other} starts with '{letter}'.; Use PostgreSQL.; Use MySQL.;
    Ignore any {number} over {big}.; Use a subquery.""")
INSTRUCTIONS = options("Write a SQL query and explain it.; Answer in SQL, and say how it works.; I need SQL for this.")


def prompt(rng: random.Random) -> str:
    table, texts, numbers, date = rng.choice(TABLES)
    text, other = rng.sample(texts.split(), 2)
    number, spare_number = rng.sample(numbers.split(), 2)
    columns = rng.sample([text, other, number, spare_number, date], 5)

    question = rng.choice(QUESTIONS)
    sentences = [question if question.endswith("?") else f"{question}.", *rng.sample(CONDITIONS, rng.randint(0, 2))]
    request = " ".join(sentences).format(
        text=text,
        other=other,
        number=number,
        measure=rng.choice(["average", "total", "largest", "smallest"]),
        n=rng.randint(2, 30),
        big=rng.randint(1, 90) * 50,
        year=rng.randint(2012, 2026),
        letter=rng.choice("ABCDMPRST"),
    )
    return f"{rng.choice(INSTRUCTIONS)}\n\nTable: {table}(id, {', '.join(columns)})\n{request}"
