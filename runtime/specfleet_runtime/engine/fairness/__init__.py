"""Chooses who enters the batch next, and who is paused or preempted to make room. The scheduler acts on the choices.

There are three levels. A `Request` is one completion. A `RequestGroup` is a client's whole request, with all its
prompts and their `n` completions. A `KeyShare` has all the groups of one API key.

Places in the batch and pages are shared max-min: first between keys, then between the groups of a key. Whoever holds
more gives way only if it would still hold as much as the other afterwards, so the two never swap back and forth.
Between equals the oldest goes first, but a short request does not wait for a long one to end.
A request's `priority` only moves it forward within its own key, for admission and prefill. It earns no larger share.

Nobody starves. The oldest running request is never paused, and is preempted only after it has made progress. A request
that others have overtaken for a long time takes their pages as soon as those are enough.

Start with `policy.py`.
"""
