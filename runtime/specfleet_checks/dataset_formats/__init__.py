"""Converts the records of ShareGPT, OpenAI batch and fine-tuning files to our own, for `bench`, `eval` and `train`.

Our record has a `prompt`, `turns` or `messages`, and the other fields of its request under `options`. Keys that a
format does not define, such as a golden set's scorers, are kept as they are, so that the caller can use or name them.
"""

from specfleet_checks.dataset_formats import batch, fine_tuning, sharegpt
from specfleet_checks.dataset_formats.records import Record


def convert(record: Record) -> Record:
    if batch.is_request(record):
        return batch.convert(record)
    if sharegpt.is_conversation(record):
        record = sharegpt.convert(record)
    return fine_tuning.convert(record)


def lacks_question(record: Record, converted: Record) -> bool:
    """The published ShareGPT files have many conversations in which no user speaks."""
    return sharegpt.is_conversation(record) and all(message["role"] != "user" for message in converted["messages"])
