"""Any text as LaTeX that needs no package. pylatexenc's needs several, and leaves `[` as it is."""

# ruff: noqa: RUF001
import unicodedata

from ablate.report.render.grid import folded, printable

_LONGEST_WORD = 16  # characters; so many of the widest letters still fit a column

_SYMBOLS = {
    **{c: f"\\{c}" for c in "&%$#_{}"},
    **{c: f"{{{c}}}" for c in "[]*-`"},  # after `\\` these are arguments, and in pairs ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "–": "--",
}
_IN_MATH = {
    "±": r"\pm", "−": "-", "×": r"\times", "÷": r"\div", "·": r"\cdot", "†": r"^\dagger", "°": r"^\circ",
    "²": "^2", "³": "^3", "µ": r"\mu", "≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx",
    "∞": r"\infty", "↑": r"\uparrow", "↓": r"\downarrow", "←": r"\leftarrow", "→": r"\rightarrow",
    "Γ": r"\Gamma", "Δ": r"\Delta", "Θ": r"\Theta", "Λ": r"\Lambda", "Ξ": r"\Xi", "Π": r"\Pi",
    "Σ": r"\Sigma", "Φ": r"\Phi", "Ψ": r"\Psi", "Ω": r"\Omega",
}  # fmt: skip
_IN_TEXT = {
    "‘": "`", "’": "'", "“": "``", "”": "''", "—": "---", "…": r"\dots", "ß": r"\ss", "ł": r"\l", "Ł": r"\L",
    "ø": r"\o", "Ø": r"\O", "æ": r"\ae", "Æ": r"\AE", "œ": r"\oe", "Œ": r"\OE", "ı": r"\i",
}  # fmt: skip
_SYMBOLS |= {c: f"${tex}$" for c, tex in _IN_MATH.items()} | {c: f"{{{tex}}}" for c, tex in _IN_TEXT.items()}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def escape(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", printable(text))))


def paragraph(text: str) -> str:
    """Escape running text, and let a line break within a long word, such as an arm's name."""
    words = unicodedata.normalize("NFC", printable(text)).split(" ")
    return " ".join(r"\hspace{0pt}".join(map(escape, _pieces(word))) for word in words)


def lacking(text: str) -> list[str]:
    """Return the characters of `text` that are written as code points, since TeX's own fonts lack them."""
    characters = dict.fromkeys(unicodedata.normalize("NFC", printable(text)))
    return [character for character in characters if _character(character).startswith("{[}U+")]


def is_greek(character: str) -> bool:
    """Return whether it is a small Greek letter that TeX has. It lacks omicron and the final sigma."""
    return "\u03b1" <= character <= "\u03c9" and character not in "\u03bf\u03c2"


def accented(character: str) -> tuple[str, str] | None:
    """Return the letter and TeX's name of its accent, if it has one that TeX can set."""
    parts = unicodedata.normalize("NFD", character)
    letter, mark = parts[0], parts[1:]
    return (letter, _ACCENTS[mark]) if letter.isascii() and letter.isalpha() and mark in _ACCENTS else None


def _pieces(word: str) -> list[str]:
    return list(word) if lacking(word) else folded(word, _LONGEST_WORD)


def _character(character: str) -> str:
    if character in _SYMBOLS or character.isascii():
        return _SYMBOLS.get(character, character)
    parts = accented(character)
    if parts:
        return f"\\{parts[1]}{{{parts[0]}}}"
    if is_greek(character):
        name = unicodedata.name(character).split()[-1].lower()
        return r"$\lambda$" if name == "lamda" else f"$\\{name}$"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex stops at a character that its fonts lack
