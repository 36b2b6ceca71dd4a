"""How a stream goes on from another pod when its own has died.

The gateway gives each request a nonce, from which a pod derives all that it would otherwise draw at random. The pod
follows each group of events with a checkpoint, which has the token ids behind them. The gateway passes on only whole
groups, and keeps the checkpoints. A *continuation* is the same request with the checkpoints so far. A pod with the same
fingerprint takes their tokens as the output so far, and begins its response at the next group.

`wire` is all that a gateway needs. What a checkpoint holds concerns only pods, and is in `checkpoints`.
"""
