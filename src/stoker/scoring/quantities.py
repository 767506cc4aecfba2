"""Whether two mathematical answers are equal. Plain numbers and units are settled here, and the rest by math-verify."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from stoker.scoring.verifier import equivalent

LONGEST = 1000  # characters of an answer that is read as mathematics
_TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan")
FUNCTIONS = frozenset({"sqrt", "pi", "log", "ln", "exp", *_TRIGONOMETRY})
TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)|operatorname)\s*\{([^{}]*)\}")
# A dollar sign opens a formula only if one that no digit follows closes it. Otherwise it is money.
TYPESET = re.compile(
    r"\$\$[^$]{1,999}\$\$|(?<!\\)\\\[(?s:.){1,999}?\\\]|\\\(.{1,999}?\\\)"
    r"|(?<![\\0-9])\$(?:\\.|[^$\\\n]){1,999}+\$(?![0-9])"
)
_FEWEST_DIGITS = 6  # of a decimal that may stand for a fraction whose digits never end

_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])|\\!\s*", ""),
        (r"\\?\$\s*", "$"),
        (r"\{,\}", ","),
        (r"(?<=[0-9])(?:\\[,;: ]|[ ~'’\u00a0\u2009\u202f])(?=[0-9]{3}(?![0-9]))", "\u202f"),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)|[~\u00a0\u2009]", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac\s*([0-9])", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\})\s*([0-9])", r"\1{\2}"),
        (r"\^\s*\{?\s*\\circ\s*\}?|\\degree|°", " degrees "),
        (r"\\?%", " percent "),
        (r"[−–]|\b(?:negative|minus) (?=[0-9])", "-"),
        (r"⁻?[⁰¹²³⁴-⁹]+", r"^{\g<0>}"),
        (r"√\s*([0-9]+|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\a-zA-Z])sqrt)\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (rf"(?<![\\a-zA-Z])({'|'.join(sorted(FUNCTIONS - {'sec'}))})(?![a-zA-Z])", r"\\\1"),
        (r"\^\s*(-?[0-9]{2,}|-[0-9])", r"^{\1}"),
        (r"\+/-", "±"),
    ]
]
_SYMBOLS = str.maketrans(
    dict(zip("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789", strict=True))
    | {"π": r"\pi ", "∞": r"\infty ", "×": r"\times ", "·": r"\cdot ", "÷": "/", "±": r"\pm ", "∪": r"\cup "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ", "√": r"\sqrt "}
    | {"½": r"\frac{1}{2}", "⅓": r"\frac{1}{3}", "⅔": r"\frac{2}{3}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
)

_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_SCALES: dict[str, Fraction | int] = {
    "percent": Fraction(1, 100),
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_UNIT_SYMBOLS = {"A": "ampere", "J": "joule", "K": "kelvin", "N": "newton", "V": "volt", "W": "watt"}
_UNIT_SYMBOLS |= {"C": "celsius", "F": "fahrenheit", "ms": "millisecond"}
_ABBREVIATIONS = {
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
    "km": "kilometer",
    "in": "inch",
    "inche": "inch",
    "ft": "foot",
    "feet": "foot",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter",
    "l": "liter",
    "s": "second",
    "sec": "second",
    "min": "minute",
    "h": "hour",
    "hr": "hour",
    "mph": "mile per hour",
    "deg": "degree",
    "sq": "square",
    "usd": "dollar",
    "eur": "euro",
    "amp": "ampere",
}
_SPEED = re.compile(r"(?:\w*meter|foot|mile) per (?:square )?(?:second|minute|hour)")
# After a number, these change its value or take back the claim.
_NO_UNITS = re.compile(
    r"\b(?:or|not|squared|cubed|factorial|plus|minus|half|halves|thirds?|fourths?|fifths?|tenths?|wrong|incorrect)\b"
    r"|\b(?:at most|at least|millionen|millones|milliard\w*)\b|^[百千万亿萬億半]"
)
AFTER_UNIT = re.compile(
    r"\b(?:in|a|an|the|each|every|for|of|on|at|to|from|and|but|so|if|when|that|is|are|was|were|do|does|did|will|left"
    r"|total|altogether|more|long)\b.*"
)
_UNIT = re.compile(
    r"(?:\s+|(?<=[0-9])-(?=[a-z]{3})|(?<=[0-9])(?=[\u4e00-\u9fff]|/[a-z]{3}|(?:st|nd|rd|th|[ckm]m|[km]g|ml|ft|lbs?|oz|mph|[ap]m)\b))"
    r"(?![abcxyz]{2,3}\b)((?:/?[^\W\d_]{2}|a (?=[a-z]{3})|[mgshlLAJKNVW]\b(?!\^\{?[4-9])|[^\W\d_a-zA-Z])"
    r"(?:[^\W\d_]|[ /.'’-]|\^\{?[23]\}?)*)$"
)
_IN_BASE = re.compile(r"(-?[0-9][0-9A-Z.]*)_\{?([0-9]+)\}?")
_PLAIN = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:(?:[,\u202f][0-9]{3})+|(?:,[0-9]{2})+,[0-9]{3})(?:\.[0-9]+)?")
_WITH_COMMA = re.compile(r"(?:[0-9]+|[1-9][0-9]{0,2}(?:[.\u202f][0-9]{3})+),[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3}){2,}")
_FRACTION = re.compile(r"(?:([0-9]+) ?)?\\frac\{(-?[0-9.]+)\}\{([0-9.]+)\}|(?:([0-9]+) )?([0-9.]+) ?/ ?([0-9.]+)")
_REPEATING = re.compile(r"([0-9]*\.([0-9]*))\\(?:overline|bar)\{([0-9]+)\}")
_SCIENTIFIC = re.compile(r"([0-9.]+) ?(?:\\times|\\cdot|[*x]) ?10\^\{?(-?[0-9]{1,3})\}?")
# Sums that are not worked out, and dates, times, versions and telephone numbers, which only look like sums.
_LITERAL = re.compile(r"-?\(?[0-9.]+(?:(?:[-+*/:. \u202f()]|\\times|\\cdot)++[0-9.]++)+\)?")
_SPACING = re.compile(r"(?<![0-9]) | (?![0-9])")
_SEPARATOR = re.compile(r"[(\[{]|[)\]}]|(?:[,;]\s*)?\b(?:or|and)\b|;|,(?![0-9]{3}\b)|(?<![0-9]),")
_VARIABLE = re.compile(r"[^\W\d_ei]")
_RELATION = re.compile(r"(?<![<>!])=|\\approx")
_ASKS_FOR_ORDER = re.compile(r"\b(?:sort|(?<!any )order|ascending|descending|revers|arrange|rank|sequence)", re.I)


@dataclass(frozen=True)
class Quantity:
    expression: str  # in LaTeX
    unit: tuple[str, ...] = ()
    scale: str = ""  # such as "percent" and "million"
    number: Fraction | None = None  # the expression's value, if it is a plain number


def read_quantity(text: str, decimal_comma: bool = False) -> Quantity:
    """`decimal_comma` settles only 1,234, since 1,5 and 1,234.5 can each be one number in only one way."""
    text = _tidy(text)
    currency = [name for sign, name in _CURRENCIES.items() if sign in text]
    text = re.sub(f"[{''.join(_CURRENCIES)}]", "", text).strip()
    words: list[str] = []
    unit = _UNIT.search(text)
    if in_base := _IN_BASE.fullmatch(text):
        text, words = in_base[1], [f"base{in_base[2]}"]
    elif unit and re.search(r"[0-9)}\]]$|\\pi$", text[: unit.start()]) and not _NO_UNITS.search(unit[1].lower()):
        text, words = text[: unit.start()], _unit_words(unit[1])
    scale = words.pop(0) if words and words[0] in _SCALES else ""
    return Quantity(text.replace("\u202f", ""), tuple(currency or words), scale, _number(text, decimal_comma))


def unwrapped(text: str) -> str:
    """Without the delimiters around LaTeX, and without the commands around words in it."""
    text = TYPESET.sub(lambda found: re.sub(r"^(?:\$\$?|\\.)|(?:\$\$?|\\[)\]])$", "", found[0]), text)
    return re.sub(" +", " ", TEXT.sub(r" \1", text)).strip()


def _tidy(text: str) -> str:
    text = unwrapped(text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return re.sub(r"[^\S\u202f]+", " ", text.translate(_SYMBOLS)).strip(" ,;。").removesuffix(".").strip()


def _unit_words(unit: str) -> list[str]:
    unit = re.sub(r"\w+", lambda word: _UNIT_SYMBOLS.get(word[0], word[0]), unit)
    unit = unit.lower().replace("per cent", "percent").replace("/", " per ").replace("metre", "meter")
    unit = re.sub(r"(\w+) ?\^\{?2\}?", r"square \1", unit.replace("litre", "liter"))
    unit = re.sub(r"(\w+) ?\^\{?3\}?", r"cubic \1", unit)
    words = re.findall(r"\w+", unit if re.fullmatch(r"(?:\w+ )?in\.?", unit) else AFTER_UNIT.sub("", unit))
    singular = (word.removesuffix("s") or word for word in words if word not in ("st", "nd", "rd", "th"))
    return " ".join(_ABBREVIATIONS.get(word, word) for word in singular).split()


def _number(text: str, decimal_comma: bool) -> Fraction | None:
    sign = -1 if text.startswith("-") else 1
    digits = text[1:].strip() if text.startswith(("-", "+")) else text
    try:
        if _WITH_COMMA.fullmatch(digits) and (decimal_comma or not _GROUPED.fullmatch(digits)):
            return sign * Fraction(re.sub("[.\u202f]", "", digits).replace(",", "."))
        if _PLAIN.fullmatch(digits) or _GROUPED.fullmatch(digits):
            return sign * Fraction(re.sub("[,\u202f]", "", digits))
        if fraction := _FRACTION.fullmatch(digits):
            whole, above, below = fraction.groups()[:3] if fraction[2] else fraction.groups()[3:]
            return sign * (int(whole or 0) + Fraction(above) / Fraction(below))
        if repeating := _REPEATING.fullmatch(digits):
            start, decimals, period = repeating.groups()
            return sign * (Fraction(f"0{start}0") + Fraction(int(period), int("9" * len(period) + "0" * len(decimals))))
        if scientific := _SCIENTIFIC.fullmatch(digits):
            return sign * Fraction(f"{scientific[1]}e{scientific[2]}")
    except (ValueError, ZeroDivisionError):
        pass
    return None


def has_decimal_comma(text: str) -> bool:
    """Whether `text` is one number if its comma marks decimals, and is none if commas mark thousands."""
    digits = read_quantity(text).expression.lstrip("-+")
    return "," in digits and bool(_WITH_COMMA.fullmatch(digits)) and not _GROUPED.fullmatch(digits)


def is_false_equation(text: str) -> bool:
    """Whether it equates two different plain numbers, as 17 = 18 does."""
    sides = (side.strip() for side in _tidy(text).split("="))
    return len({Fraction(side) for side in sides if _PLAIN.fullmatch(side.removeprefix("-"))}) > 1


@dataclass(frozen=True)
class Comparison:
    """The question tells whether 5 may stand for 5 million, and whether the order of a list matters."""

    question: str = ""
    decimal_comma: bool | None = None  # how the file of answers writes numbers, if that is known

    def equal(self, gold: str, answer: str, typeset: bool = False) -> bool:
        """`typeset` says that one of them stood in a box or between LaTeX's delimiters."""
        if gold == answer:
            return True
        if max(len(gold), len(answer)) > LONGEST:
            return False
        expected, given = _members(gold), _members(answer)
        if self.decimal_comma is not False and has_decimal_comma(gold):
            if self._equal_members(gold, answer):
                return True
            if self.decimal_comma:
                return False
        elif has_decimal_comma(answer) and self._quantity(gold).number is not None and len(expected) == 1:
            return self._equal_members(gold, answer)
        if len(expected) == 1 or len(given) == 1:  # the several must then be ways of writing the one
            if all(self._equal_members(one, other) for one in expected for other in given):
                return True
        elif len(expected) == len(given):
            solutions = typeset or re.search(r"[=\\]|\b(?:or|and)\b", f"{gold} {answer}")
            if solutions and not _ASKS_FOR_ORDER.search(self.question):
                return _pair_off(expected, given, self._equal_members)
            return all(map(self._equal_members, expected, given))
        # One side may still hold several values: a set, or a ±.
        sides = [read_quantity(each).expression for each in (gold, answer)]
        several = len(expected) != len(given) and any(re.search(r"\\pm|^\\?\{", side) for side in sides)
        return several and _verify(*sides)

    def _quantity(self, text: str) -> Quantity:
        return read_quantity(text, bool(self.decimal_comma))

    def _equal_members(self, gold: str, answer: str) -> bool:
        expected, given = (self._quantity(each) for each in (gold, answer))
        if re.search(r"[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", expected.expression)) and expected.number is None:
            # Where there are variables, the m of "2 m" is one too.
            return _verify(*(_tidy(each).replace("$", "") for each in (gold, answer))) or self._same(expected, given)
        expected = self._result(expected, prefer_number=True)
        return self._same(expected, self._result(given, prefer_number="\\" not in expected.expression))

    def _result(self, quantity: Quantity, prefer_number: bool) -> Quantity:
        """Of x = 2 + 3 = 5, the 5. Of a value and its approximation, the one that has the right answer's form."""
        if len(sides := _RELATION.split(quantity.expression)) == 1 or re.search(r"[<>]|\\[lgn]e", quantity.expression):
            return quantity
        if "\\approx" in quantity.expression and not prefer_number:
            sides.pop()
        first, last = (self._quantity(side) for side in (sides[0], sides[-1]))
        if first.number is not None and last.number is None and _LITERAL.fullmatch(last.expression):
            return first
        return Quantity(last.expression, quantity.unit, quantity.scale, last.number)

    def _same(self, expected: Quantity, given: Quantity) -> bool:
        if not _units_agree(expected.unit, given.unit):
            return False
        same_scale = expected.scale == given.scale or self._scale_is_understood(expected, given)
        if expected.number is not None and given.number is not None:
            if same_scale and _equal_numbers(expected, given):
                return True
            if given.scale == "percent" and expected.number.denominator == 1 and abs(expected.number) > 1:
                return False  # 2500% is no way to write 25 apples
            return expected.number * _SCALES.get(expected.scale, 1) == given.number * _SCALES.get(given.scale, 1)
        if not same_scale:
            return False
        if expected.number is not None and _VARIABLE.search(re.sub(r"\\[a-zA-Z]+", " ", given.expression)):
            return False  # which spares the verifier most of what an untrained model writes
        if any(each.number is None and _LITERAL.fullmatch(each.expression) for each in (expected, given)):
            return _SPACING.sub("", expected.expression) == _SPACING.sub("", given.expression)
        return _verify(*(_as_latex(each) for each in (expected, given)))

    def _scale_is_understood(self, expected: Quantity, given: Quantity) -> bool:
        """Whether one side may leave out the other's "percent" or "million", as it may a unit."""
        if expected.scale and given.scale:
            return False
        scale = expected.scale or given.scale
        if scale in self.question.lower().replace("%", "percent"):
            return True
        return scale == "percent" and (not given.scale or given.number is None or abs(given.number) >= 1)


def _units_agree(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """One may say more than the other, as "apples per day" does. But a speed is no length."""
    shorter, longer = sorted((first, second), key=len)
    is_speed = len(shorter) == 1 and _SPEED.match(" ".join(longer))
    return longer[: len(shorter)] == shorter and not is_speed


def _members(text: str) -> list[str]:
    """Split at the commas, "and" and "or" that stand outside all brackets."""
    text, members, depth, start = _tidy(text), [], 0, 0
    for found in _SEPARATOR.finditer(text):
        if found[0] in "([{":
            depth += 1
        elif found[0] in ")]}":
            depth -= 1
        elif depth == 0:
            members.append(text[start : found.start()].strip())
            start = found.end()
    return [*members, text[start:].strip()]


def _pair_off(expected: list[str], given: list[str], equal: Callable[[str, str], bool]) -> bool:
    left = list(given)
    for member in expected:
        partner = member if member in left else next((each for each in left if equal(member, each)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True


def _equal_numbers(expected: Quantity, given: Quantity) -> bool:
    assert expected.number is not None and given.number is not None
    for decimal, fraction in ((expected, given), (given, expected)):
        assert decimal.number is not None and fraction.number is not None
        digits = re.fullmatch(r"-?([0-9]*)\.([0-9]+)", decimal.expression)
        endless = (fraction.number * 10**100).denominator != 1
        if digits and endless and len((digits[1] + digits[2]).lstrip("0")) >= _FEWEST_DIGITS:
            return abs(decimal.number - fraction.number) * 10 ** len(digits[2]) < 1
    return expected.number == given.number


def _as_latex(quantity: Quantity) -> str:
    if quantity.number is None or _PLAIN.fullmatch(quantity.expression.lstrip("-")):
        return quantity.expression
    return rf"\frac{{{quantity.number.numerator}}}{{{quantity.number.denominator}}}"


def _verify(gold: str, answer: str) -> bool:
    sets = (re.sub(r"^\{(.*,.*)\}$", r"\\{\1\\}", each) for each in (gold, answer))
    return bool(answer) and (gold == answer or equivalent(*sets))
