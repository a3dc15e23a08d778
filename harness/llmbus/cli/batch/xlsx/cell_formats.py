"""Formats a workbook's numbers and dates by their format codes, as a spreadsheet shows them."""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

# A token is a quoted text, an escaped character, padding, a bracket, a part of a date, or any one
# character.
_TOKEN = re.compile(
    r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+(?:\.0+)?|e[+-]0+|.', re.I | re.S
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARE = {
    **{"<": operator.lt, "<=": operator.le, "=": operator.eq},
    **{">": operator.gt, ">=": operator.ge, "<>": operator.ne},
}
_DIGITS = "0", "#", "?"
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)
# These codes follow the locale of whoever opens the file, so they get a form that nobody misreads.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


def display_text(value: object, code: str) -> str:
    """Returns the text that a spreadsheet shows for a value with this format code."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(Decimal(f"{value:.15g}"), code)  # A spreadsheet keeps 15 digits.
        case datetime():
            return _date_time(value, _LOCAL_DATES.get(code, code))
        case date():
            return display_text(datetime.combine(value, time()), code)
        case time():
            return display_text(datetime.combine(date(1900, 1, 1), value), code)
        case timedelta():
            clock = datetime.min + abs(value) % timedelta(days=1)
            return "-" * (value.days < 0) + _date_time(clock, code, abs(value))
    return str(value)


def _sections(code: str) -> list[list[str]]:
    """Splits a format code at its semicolons, into lists of tokens."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        sections.append([]) if token == ";" else sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    """Returns a token's text. Colours and padding have none, and `[$€-407]` is its currency."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in '"\\[_*':
        return {'"': token[1:-1], "\\": token[1]}.get(token[0], "")
    return token


def _number(value: Decimal, code: str) -> str:
    if not value.is_finite():
        return str(value)
    tokens, sign = _section_for(value, _sections(code))
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    if places and "/" in tokens and "?" in tokens:
        return f"{value:f}"  # A fraction is written as a decimal, which says the same.
    value, texts = abs(value), list(map(_literal, tokens))
    if not places:
        plain = f"{value:f}" if abs(value.adjusted()) < 16 else f"{value:E}"
        texts = [plain if t.lower() in ("general", "@") else _literal(t) for t in tokens]
        return sign + "".join(texts).strip()

    point = tokens.index(".") if "." in tokens else places[-1] + 1
    whole, fraction = [at for at in places if at < point], [at for at in places if at > point]
    value *= 100 ** tokens.count("%")
    is_grouped = False
    for at, token in enumerate(tokens):
        # A comma groups thousands between digits, and divides by 1,000 after them.
        if token == "," and at > places[0]:
            texts[at], is_grouped = "", is_grouped or at < places[-1]
            value /= 1 if at < places[-1] else 1000
        elif token[:2].upper() in ("E+", "E-"):
            power = value.adjusted() - len(whole) + 1 if value else 0
            value, texts[at] = value.scaleb(-power), f"E{power:+0{len(token) - 1}d}"
    rounded = _EXACT.quantize(value, Decimal(1).scaleb(-len(fraction)))
    before, _, after = f"{rounded:f}".partition(".")
    before = f"{int(before):,}".lstrip("0") if is_grouped else before.lstrip("0")
    for digits, slots in (before[::-1], whole[::-1]), (after.rstrip("0"), fraction):
        for count, at in enumerate(slots):
            texts[at] = digits[count : count + 1] or "0" * (tokens[at] == "0")
    first = whole[0] if whole else point
    texts[first] = before[: max(0, len(before) - len(whole))] + texts[first]
    return sign * bool(rounded) + "".join(texts).strip()


def _section_for(value: Decimal, sections: list[list[str]]) -> tuple[list[str], str]:
    """Returns the section that applies to a number, and its sign unless the section writes that."""
    sign = "-" * value.is_signed()
    conditions = [next(filter(None, map(_CONDITION.match, each)), None) for each in sections]
    if any(conditions):
        for tokens, found in zip(sections, conditions, strict=True):
            if not found or _COMPARE[found[1]](value, Decimal(found[2])):
                return tokens, "" if "-" in map(_literal, tokens[:3]) else sign
        return ["General"], sign
    numeric = [tokens for tokens in sections if "@" not in tokens] or sections
    if sign and len(numeric) > 1:
        return numeric[1], ""
    return numeric[2 if not value and len(numeric) > 2 else 0], sign


def _date_time(value: datetime, code: str, elapsed: timedelta = timedelta()) -> str:
    """Formats a date or a time. `elapsed` is the whole duration, for codes such as `[h]`."""
    tokens = _sections("yyyy-mm-dd hh:mm:ss" if code == "General" else code)[0]
    keys = [token.lower() for token in tokens]
    hour = (value.hour % 12 or 12) if "am/pm" in keys else value.hour
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    names = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p", "yy": "%y"}
    totals = {"h": 3600, "m": 60, "s": 1}
    units = {at: key.lstrip("[")[:1] for at, key in enumerate(keys) if re.match(r"\[?[ymdhs]", key)}

    def is_minute(at: int) -> bool:
        """Returns whether an "m" is a minute: it follows the hours or precedes the seconds."""
        earlier = [unit for place, unit in units.items() if place < at]
        later = [unit for place, unit in units.items() if place > at]
        return earlier[-1:] == ["h"] or later[:1] == ["s"]

    def spelled(at: int, key: str) -> str:
        if re.fullmatch(r"\[(h+|m+|s+)\]", key):
            return f"{int(elapsed.total_seconds()) // totals[key[1]]:0{len(key) - 2}d}"
        if key[0] in "ymda" and (name := names.get(key[:5] if key[0] == "a" else key[:4])):
            return value.strftime(name)
        if key[0] == "y":
            return str(value.year)
        if key[0] not in numbers:
            return _literal(tokens[at])
        letters, point, zeros = key.partition(".")
        number = value.minute if key[0] == "m" and is_minute(at) else numbers[key[0]]
        return f"{number:0{len(letters)}d}{point}" + f"{value.microsecond:06d}"[: len(zeros)]

    return "".join(spelled(at, key) for at, key in enumerate(keys)).strip()
