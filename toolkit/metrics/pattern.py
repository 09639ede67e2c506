"""The part of a text that is compared."""

import re

from toolkit.settings import SettingError


class AnswerPattern:
    """Finds the last match that has any text. Of a match with groups, the first group that has text counts."""

    def __init__(self, pattern: str) -> None:
        try:
            self._compiled = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            problem = f"is no regular expression: {error}. Fix it, and in a shell put it in single quotes."
            raise SettingError("answer_pattern", problem) from None

    def find(self, text: str) -> str:
        """Empty where there is none."""
        for match in reversed(list(self._compiled.finditer(text))):
            for part in match.groups() or [match[0]]:
                if part and part.strip():
                    return part.strip()
        return ""
