"""Surroundings for the values. `{v}` is the value, and `{h}` a harmless one.

These were written after the patterns were finished. If a pattern is changed to suit one, replace them all.
"""

ANY = [  # nothing in these says what the value is
    "Summarise the ticket: customer pasted {v} into the chat, reference {h}.",
    "| 17 | {v} | {h} |",
    "<tr><td>{v}</td><td>{h}</td></tr>",
    "rows = [('{h}', '{v}')]",
    "Is {v} still the right one? The old record said {h}",
    "[{h}] WARN retrying\tfield={v}\tattempt=3",
]
TEMPLATES = {
    "key or token": [
        *ANY,
        "env:\n  - name: UPSTREAM\n    value: {v}\n  - name: BUILD\n    value: {h}",
        "curl -H 'X-Api-Key: {v}' https://api.internal/v3/items",
        "I committed `{v}` by mistake. How do I rewrite the history?",
        "const headers = {{ Authorization: `Bearer {v}` }};",
        "[default]\ncredential = {v}\nregion = eu-west-1",
    ],
    "private key": [
        "Convert this to PKCS#8:\n```\n{v}\n```",
        "$ cat ~/.ssh/deploy\n{v}\n$ echo {h}",
        "<signing>{v}</signing>",
        "The file holds {v} and nothing else.",
    ],
    "password in a URL": [
        "MONGO=mongodb+srv://reports:{v}@cluster0.example.net/?retryWrites=true",
        "kombu.exceptions.OperationalError: amqp://guest:{v}@rabbit:5672// refused ({h})",
        "pip install --index-url 'https://ci:{v}@pypi.corp.example/simple' tool",
        "create_engine('mysql+pymysql://root:{v}@127.0.0.1/shop')",
    ],
    "named password": [
        "spring.datasource.password={v}",
        "Username: jdoe\nPassword: {v}\nServer: {h}",
        "{{'user': 'svc', 'passwd': '{v}'}}",
        "They reset my password to {v} but I still cannot sign in.",
        "Server=sql1;User Id=sa;Pwd={v};Encrypt=true",
        "The wifi password for guests is {v}",
    ],
    "email": [*ANY, "cc {v}; and ask for {h}", "[me](mailto:{v})", "Author: A Dev <{v}>", "Unsubscribe {v}, please!"],
    "phone": [
        *ANY,
        "Best wishes\nM: {v}\nW: example.org",
        "You can reach the site manager at {v} after six.",
        "mobile_number: {v}",
        "Why does nobody pick up when I dial {v}?",
        "Driver's number is {v}. Parcel {h}.",
        "Fax {v} (attention: accounts)",
    ],
    "card": [*ANY, "PAN {v} exp 04/28 cvv 123", "Why was {v} declined for {h}?", "Refund to the Visa {v}."],
    "IBAN": [*ANY, "Bankverbindung: {v} (Sparkasse)", "My salary should go to {v} from now on.", "acct={v};ccy=EUR"],
    "national id": [
        *ANY,
        "Employee's social security number: {v}",
        "Fill in the tax form for ID {v}, please.",
        "Identity document no. {v}, issued last May",
        "taxpayer_id={v}",
    ],
    "person": [
        "Draft a reference for {v}, who worked here for three years.",
        "Attendees: {v} and the finance team",
        "Hi, this is {v} again, about {h}.",
        "Patient {v} reports a mild headache.",
        "Can you move my meeting with {v} to Tuesday?",
    ],
    "place": [
        "We are moving to {v} next spring.",
        "The parcel {h} is stuck in {v}.",
        "She was born in {v} and studied abroad.",
        "Destination: {v}",
    ],
}
