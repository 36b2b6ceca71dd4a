"""Surroundings for the values. `{v}` is the value, and `{h}` a harmless one."""

ANY = [
    "{v}",
    "Please check {v} and tell me about {h}.",
    "id,value,note\n{h},{v},ok",
    '{{"ref": "{h}", "value": "{v}"}}',
    "- **{v}** (see {h})",
    "INFO job={h} got '{v}' from upstream",
]
TEMPLATES = {
    "key or token": [*ANY, "export SERVICE_KEY={v}", 'client = Client(api_key="{v}")', "Bearer {v} gives a 401."],
    "private key": ["{v}", "Why does ssh refuse this?\n\n{v}\n\nIt is for {h}.", 'key = """{v}"""'],
    "password in a URL": [
        "postgres://app:{v}@db.internal:5432/main",
        "I ran git clone https://bot:{v}@host.io/a.git at {h}",
    ],
    "named password": [
        "password: {v}",
        "DB_PASSWORD={v}\nBUILD={h}",
        "My password is {v} and it fails.",
        'login(password="{v}")',
    ],
    "email": [*ANY, "Write to {v}.", "From: Support <{v}>"],
    "phone": [*ANY, "Call me on {v}.", "Tel: {v}\nOrder {h}", "My phone number is {v}, thanks"],
    "card": [*ANY, "Charge my card {v} 12/29.", "I paid with {v} yesterday."],
    "IBAN": [*ANY, "Send it to {v} by Friday.", "IBAN: {v} BIC: ABCDEFGH"],
    "national id": [*ANY, "My national id is {v}.", "SSN: {v}"],
    "person": ["My name is {v}.", "Write a letter to {v} about order {h}.", "Regards,\n{v}", "{v} called today."],
    "place": ["I live in {v}.", "Book a flight to {v} for order {h}.", "What is the weather like in {v}?"],
}
