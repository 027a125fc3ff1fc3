"""Positions from random games, with a "best" move that a small model can learn."""

import random

import chess


def positions(count, seed=0):
    """Pairs of a FEN and the legal move that is first in UCI's alphabet."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        board = chess.Board()
        while board.ply() < 24 and (moves := sorted(board.legal_moves, key=str)):
            found[board.fen()] = str(moves[0])
            board.push(rng.choice(moves))
    return list(found.items())[:count]


def write_csv(path, count):
    path.write_text("FEN,Move\n" + "".join(f"{fen},{move}\n" for fen, move in positions(count)))
    return path
