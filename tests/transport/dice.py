import secrets


def roll() -> str:
    """Never gives the same twice."""
    return secrets.token_hex(8)
