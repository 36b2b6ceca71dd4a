"""What a rank is told when its process starts. Importing this does not import torch."""

from dataclasses import dataclass
from socket import socket


@dataclass(frozen=True)
class Seat:
    rank: int  # among all the stages' ranks
    local: int  # among those of this machine, and so its GPU
    neighbours: int  # ranks on this machine, itself included, which share its cores and memory
    interface: str  # of the network, on which to listen
    store: tuple[str, int]  # where the ranks meet
    listener: socket | None = None  # rank 0's, bound to that address
