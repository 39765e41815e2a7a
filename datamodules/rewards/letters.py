"""Multiple choice: which options a reply or a reference picks."""

import re
from collections.abc import Mapping

from omni.datamodules.rewards.comparison import same_text
from omni.datamodules.rewards.extraction import Statement, bare, sentences, stated_answer
from omni.datamodules.rewards.notation import plain
from omni.datamodules.rewards.references import accepted_answers

# The labels that a text picks. Empty: it hedges or contradicts itself. None: it names no option.
Picked = frozenset[str] | None

_LABEL = r"(?:[A-Za-z]|\d{1,2})"
_INTRODUCTION = re.compile(r"\A(?:options?|choices?|letters?) ", re.IGNORECASE)
_ALONE = re.compile(rf"[(\[{{<]? ?({_LABEL}) ?[)\]}}>]?[.:]?")
_BETWEEN_LABELS = re.compile(r"""[ ,;&/.:()\[\]{}'"]|\b(?:and|or)\b""")
_LABELLED = re.compile(
    rf"[(\[]?({_LABEL})(?: ?[)\]:]|\.(?!(?<=\d\.)\d)| -(?= [A-Za-z]{{2}})|(?= \()| is (?:the )?correct\b)"
)
_ANOTHER_LABEL = re.compile(
    r"(?<!\w)([A-Z])(?:\)|[.:] (?=\S))|(?:^|\bor|\band|[,;/]) ?(?:[Oo]ption )?\(?([A-Z]|\d(?=[.):]))(?:[.):]|\W*+$)"
)
_ALTERNATIVE = re.compile(r"\bor\b|/")
_MENTION = re.compile(r"\b(?i:option|choice|choose|pick|select) [(*]*+([A-Z])\b|(?<!\w)\(([A-Z])\)|\*\*([A-Z])\b[.)*]")
_DOUBT = re.compile(r"\b(?:not|or|nor|and|wrong|incorrect)\b|n't|\?")


def chosen_letter(box: str, options: Mapping[str, str]) -> str | None:
    """The one offered letter that the box holds or starts with."""
    picked = picked_by_text(box, options, is_lenient=False)
    return min(picked) if picked and len(picked) == 1 else None


def right_picks(answer: str, options: Mapping[str, str]) -> list[frozenset[str]]:
    """What a reference accepts. Several letters mean all of them; several texts mean any."""
    accepted = accepted_answers(answer)
    if all(item in options for item in accepted):
        return [frozenset(accepted)]
    return [picked for item in accepted if (picked := picked_by_text(item, options, is_lenient=True))]


def picked_by_reply(reply: str, options: Mapping[str, str], is_lenient: bool) -> Picked:
    """What the stated answer picks or, without one, the reply's opening or closing line."""
    if statement := stated_answer(reply):
        return _picked_by_statement(statement, options, is_lenient)
    lines = [line for line in reply.splitlines() if line.strip()] or [""]
    if len(lines) == 1 and (picked := picked_by_text(reply, options, is_lenient)) is not None:
        return picked
    picks = [_picked_by_statement(Statement(line, "label"), options, is_lenient=False) for line in lines]
    if len({picked for picked in picks if picked is not None}) == 1 and (picks[0] or picks[-1]):
        return picks[0] or picks[-1]
    if [_alone(_cleaned(line), options) is not None for line in lines[-2:]] == [False, True]:
        return picks[-1]  # after going through the options
    if picks[-1] is not None:  # it lists them
        return frozenset()
    return _mentioned(sentences(reply)[-1], options) if is_lenient else None


def picked_by_text(text: str, options: Mapping[str, str], is_lenient: bool) -> Picked:
    """From `B`, `(B)`, `B. water` or `A and C`. If lenient, also from `b` and from an option's own text."""
    cleaned = _cleaned(text)
    if label := _alone(cleaned, options):
        return frozenset([label])
    if is_lenient and (label := _by_own_text(text, options)):
        return frozenset([label])
    if is_lenient and (_ALONE.fullmatch(cleaned) or _LABELLED.match(cleaned)):
        cleaned = cleaned[:2].upper() + cleaned[2:]
    labels = _BETWEEN_LABELS.sub("", cleaned)
    if labels.isalpha() and set(labels) <= options.keys() and len(set(labels)) == len(labels):
        return frozenset(() if _ALTERNATIVE.search(cleaned) else labels)
    return _labelled(cleaned, options)


def _picked_by_statement(statement: Statement, options: Mapping[str, str], is_lenient: bool) -> Picked:
    if statement.is_withdrawn():
        return frozenset()
    picks = (picked_by_text(reading, options, is_lenient) for reading in statement.readings())
    return next((picked for picked in picks if picked is not None), None)


def _cleaned(text: str) -> str:
    return _INTRODUCTION.sub("", plain(bare(text)))


def _alone(text: str, options: Mapping[str, str]) -> str | None:
    match = _ALONE.fullmatch(text)
    return match[1] if match and match[1] in options else None


def _by_own_text(text: str, options: Mapping[str, str]) -> str | None:
    """Options may differ only in case, as `Aa` and `aa` do, so the very same text goes first."""
    exact = [label for label, option in options.items() if option and bare(option) == bare(text)]
    alike = exact[:1] or [label for label, option in options.items() if option and same_text(text, option)]
    return alike[0] if len(alike) == 1 else None


def _labelled(text: str, options: Mapping[str, str]) -> Picked:
    """From a label and what follows it, which may name further labels or another option's text."""
    match = _LABELLED.match(text)
    if match is None or match[1] not in options:
        own = options.get(text[:1])
        return frozenset(text[:1]) if own and text[1:2] in " -," and same_text(text[1:].lstrip(" -,="), own) else None
    label = match[1]
    rest = text[match.end() :].strip()
    if options[label] and same_text(rest, options[label]):
        return frozenset([label])
    if _by_own_text(rest, options):
        return frozenset()
    rest = re.sub(re.escape(plain(options[label])), "", rest, count=1, flags=re.IGNORECASE).strip()
    named = {label, *(first or second for first, second in _ANOTHER_LABEL.findall(rest))} & options.keys()
    is_hedge = _ALTERNATIVE.search(rest) if len(named) > 1 else rest.lower().startswith("or ")
    return frozenset(() if is_hedge else named)


def _mentioned(sentence: str, options: Mapping[str, str]) -> Picked:
    """The only option that a closing sentence speaks of, as in `So option B fits.`"""
    named = {"".join(groups) for groups in _MENTION.findall(sentence)} & options.keys()
    return frozenset(named) if len(named) == 1 and not _DOUBT.search(sentence) else None
