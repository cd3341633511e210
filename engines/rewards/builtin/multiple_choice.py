"""The `multiple_choice` reward: finds which option a response picks, in English or Chinese."""

import re

from reprise.artifacts.recipe.sections.reward import Part
from reprise.engines.rewards.base import PerGoldReward, RewardResult, Submission, verdict
from reprise.engines.rewards.extraction.markers import HEDGE, Marked, boxes, finished, given, is_supposed, statements
from reprise.engines.rewards.extraction.thinking import after_thinking
from reprise.engines.rewards.math.notation import tidied, with_plain_signs, without_text_commands

_LONGEST_LINE, _REACH = 1000, 40
_REST = r"\s*(?=(.{1,200}))"
_SENTENCE_END = re.compile(r"。|(?<=[a-z]{2})\. |\. (?=(?:But|However|So|Wait|No|This|It)\b)")
_SURELY = (
    r"(?:therefore|thus|indeed|in fact|of course|(?:most )?likely"
    r"|(?:clear|probab|definite|certain|actual|obvious|sure|undoubted|simp|real|absolute|evident)ly)"
)
_SAYS_IS = re.compile(
    r"(?<!wrong )(?<!incorrect )(?<!tempting )(?<!misleading )\b(?:answer|option|choice)"
    r"(?: (?:to|for|here)\b[^.\n]{0,40}?)? "
    rf"(?:is|(?:would|must|should) be)\b(?:,? {_SURELY},?)?:?{_REST}",
    re.IGNORECASE,
)
_CHOOSES = re.compile(
    r"(?:\b(?:I|we|let's)(?:'d|'ll|'m| would| will| should| am| therefore)* "
    r"(?:pick|choose|select|say|go(?:ing)? (?:with|for))"
    rf"|(?:^|(?<=[\s,.。我应该要])|(?<=所以)|(?<=因此))(?<!不[应该要])(?<!不应该)选择?(?!项)):?{_REST}",
    re.IGNORECASE,
)
_TAKES_IT_BACK = re.compile(
    r"[)* ]*,? *(?:but (?:it|this|that)(?:(?: is|'s| would be) "
    r"(?:wrong|incorrect|a mistake|not (?:right|correct))| fails)"
    r"|(?:但是?|可是|不过)[这那它]?(?:其实)?是?(?:错|不对|不正确))"
)
# `The answer is B, which is false` picks B, where the question asks for the false one.
_ANOTHER, _FAULT = (
    re.compile(r"other (?:\w+ )?\Z"),
    re.compile(r", (?:which|but)\b.*(?:fails|wrong|incorrect|false|not|n't)"),
)
_NEGATION = re.compile(
    r"(?:\b(?:not|cannot|never|neither|nor|than|instead of|except|rules? out|eliminate|reject)|n't|不|排除|除了)"
    r"(?: ?(?:be|pick|choose|select|it is|think|option|choice|[应该能会要可选择项是为]))*[ *(]*\Z",
    re.IGNORECASE,
)
_WRONG = (
    r"(?:(?:is|are|would be|seems) (?:also |clearly )?(?:wrong|incorrect|false|not|ruled out)\b|(?:is|does|ca)n't"
    r"|not (?:正确|答案|对的)|(?:does not|cannot)\b"
    r"|(?:的?说法)?[是也都均]?(?:错(?![位觉配义])|有误|不(?:对(?![称等])|正确|符|合[题适理]|成立|可[能以取选行])))"
)
_RIGHT = (
    r"(?:(?:is|seems) (?:the |clearly )?(?:right|correct|best|true|answer|most)\b|fits\b"
    r"|(?:的?说法)?[是最才]?(?:正确|对的|符合|合适))"
)
# What follows `B.` may be the option's own text, such as 错误, so it takes a subject to reject the option.
_REJECTS = re.compile(
    rf"[)* ]*(?:选?项 ?|[.:)] ?(?:No, )?(?:(?i:this|that|it)(?: \w+)? |[这该此]个?(?:选项)?))?{_WRONG}|[.:)] No\. "
)
_REJECTS_AT_ONCE = re.compile(rf"[)*]*(?: (?=[a-z])|选?项)?{_WRONG}")


class MultipleChoiceReward(PerGoldReward):
    """1 if the response picks the right option's label, such as `B`, and no other."""

    def __init__(self, options: Part) -> None:
        super().__init__(options)
        label, apart = f"[{options.choices}]", r"(?<![A-Za-z\d'.-])"
        self._alone = re.compile(rf"(?:option |choice |选项)?[(\[]?({label})[)\].:]*(?:选?项)?", re.IGNORECASE)
        # `A` and `I` are words too, so before another word they need brackets or a stop. So does any small letter.
        word = rf"[AI] (?!(?:{HEDGE}|and|is|because|since)\b)[a-z]"
        small = rf"(?=[a-z](?:[.),:]?$|[.),:] |。| +(?:{HEDGE}|because|since)\b))"
        picked = (
            rf"(?:(?i:option|choice) |选项)?(?:\((?i:({label}))\)"
            rf"|(?!{word})({label})(?![A-Za-z\d_'-]|\.[A-Za-z]\.|(?<=\d)\.\d)"
            rf"|{small}(?i:({label})))"
        )
        joint = (
            rf"[)\s]*(?:选?项 *)?(?:(?:[,;/&]|\b(?:{HEDGE}|and)\b)\s*)+|[.)]? +(?=\(?{label}[.)]?(?: \(?{label}\b|$))"
        )
        self._leading = re.compile(picked)
        self._another = re.compile(rf"(?:{joint}){picked}")
        self._alternative = re.compile(rf"\b{HEDGE} +{picked}")
        named = rf"(?:option |选项)?\(?\b{label}(?![A-Za-z\d])\)?"
        several = rf"{named}(?:, +{named})*,? +n?or +{named}"
        self._ruled_out = re.compile(rf"\b(?:not|neither|than|instead of) +{several}|{several} ?(?={_WRONG})", re.ASCII)
        self._item = re.compile(rf" \(?({label})[.)] ")
        self._heading = re.compile(rf"^[ *]*\(?((?i:{label})(?=[.):] )|{label}(?=[.):]))", re.MULTILINE)
        self._mention = re.compile(rf"{apart}({label})(?![A-Za-z\d'-])")
        self._approved = re.compile(rf"{apart}({label})[)* ]*(?:选?项)?{_RIGHT}")
        self._in_a_sentence = re.compile(
            rf"\(({label})\)|(?:\b(?i:is|it's|be|so|thus|therefore|hence|probably|think|choose|option|choice),? +"
            rf"(?:{_SURELY} )?"
            r"|\b(?i:answer) - |[是为]|选项)"
            rf"[* ]*({label})(?=[* ]*(?:选?项|[吧了])?(?:[,.;!。\n]|$| (?:{HEDGE}|and|because|since)\b))"
        )

    def grade(self, submission: Submission) -> RewardResult:
        text = with_plain_signs(after_thinking(submission.response))
        picks = self._stated(text, submission.cut_off)
        if picks is None:
            picks = self._on_a_line_alone(text) if submission.cut_off else self._implied(text)
        if len(picks) != 1:
            return verdict(False)
        (pick,) = picks
        return verdict(pick == self._label_of(submission.answer), pick)

    def accepts_gold(self, gold: str) -> bool:
        return self._label_of(gold) is not None

    def _label_of(self, text: str) -> str | None:
        """The label, if the text is nothing else."""
        match = self._alone.fullmatch(_plain(text))
        return match[1].upper() if match else None

    def _stated(self, text: str, cut_off: bool) -> set[str] | None:
        """None if the response does not say in so many words what it picks."""
        boxed = boxes(text)
        if boxed is None:
            return set()
        said = sorted([*statements(text), *_said(_SAYS_IS, text)], key=lambda each: each.start)
        for marked in (boxed, said, _said(_CHOOSES, text)):
            if picking := [each for each in marked if self._labels(each.text)]:
                if cut_off and marked is not boxed and not (picking := finished(text, picking)):
                    return set()
                return set().union(*map(self._labels, given(text, picking, lambda line: frozenset(self._labels(line)))))
        return None

    def _on_a_line_alone(self, text: str) -> set[str]:
        first, ended, _ = text.lstrip().partition("\n")
        label = self._label_of(first) if ended else None
        return {label} if label and self._implied(text) == {label} else set()

    def _implied(self, text: str) -> set[str]:
        """What a response picks without a marker: by a label on its own line, or by what it approves and rejects."""
        lines = text.strip().splitlines() or [""]
        headings = {each.upper() for each in self._heading.findall(text)}
        if len(headings) < 2 and (label := self._label_of(lines[-1])):
            return {label, *(other for line in lines if (other := self._label_of(line)))}
        rejected = {each[1] for each in self._mention.finditer(text) if _is_rejected(text, *each.span())}
        named = set(self._approved.findall(text))
        for match in self._in_a_sentence.finditer(text):
            start = match.start(1) - 1 if match[1] else match.start(2)
            if not is_supposed(text, start):
                named |= self._labels(text[start : start + _REACH].partition("\n")[0])
        if rejected or self._approved.search(text):  # it goes through the options, so the first means nothing
            first, last = self._label_of(lines[0]), self._label_of(text.split()[-1])
            return (named | {each for each in (first, last) if each}) - rejected or self._labels(lines[0]) - rejected
        return headings | self._labels(lines[0]) | named

    def _labels(self, line: str) -> set[str]:
        """The one that the line starts with, and any that it offers besides."""
        if label := self._label_of(line):
            return {label}
        line = self._ruled_out.sub("", _plain(line))
        matches = []
        match = self._leading.match(line)
        while match and not _REJECTS_AT_ONCE.match(line, match.end()):
            matches.append(match)
            match = self._another.match(line, match.end())
        matches += self._alternative.finditer(line) if matches else []
        items = set(self._item.findall(line)) if matches else set()  # as in `A. Rome B. Paris C. Oslo`
        return {(each[1] or each[2] or each[3]).upper() for each in matches} | (items if len(items) > 1 else set())


def _said(pattern: re.Pattern[str], text: str) -> list[Marked]:
    said = []
    for match in pattern.finditer(text):
        sentence = _SENTENCE_END.split(match[1], maxsplit=1)[0]
        is_another = _ANOTHER.search(text, max(0, match.start() - _REACH), match.start()) and _FAULT.search(sentence)
        if not (is_supposed(text, match.start()) or is_another or _TAKES_IT_BACK.match(sentence.lstrip("(*")[1:])):
            said.append(Marked(sentence, match.start(), match.start(1) + len(sentence)))
    return said


def _is_rejected(text: str, start: int, end: int) -> bool:
    before = _NEGATION.search(text, max(0, start - _REACH), start)
    return bool(before or _REJECTS.match(text, end) or _TAKES_IT_BACK.match(text, end))


def _plain(line: str) -> str:
    return without_text_commands(tidied(line[:_LONGEST_LINE])).replace("*", "").strip("\"'")
