"""The table that races come to, as JSON and as text."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.timing import LEAST_TURNS, ratio
from ptekit.exir_ext.tuning import BY_RULE, FORMAT
from ptekit.exir_ext.wording import counted, readable_time
from ptekit.frontend.tuning.racing import Race, winner


@dataclass(frozen=True)
class Outcome:
    backend: str
    measured_on: str
    races: Sequence[Race]
    # Of the model, with those that never ran.
    count: int

    @property
    def _decided(self) -> list[tuple[Race, str]]:
        enough = (
            race
            for race in self.races
            if len(race.seconds.get(BY_RULE, ())) >= LEAST_TURNS or race.faults or _is_rout(race)
        )
        return [(race, form) for race in enough if (form := winner(race))]

    def as_dict(self) -> dict[str, Any]:
        problems = {
            race.entry.key: {
                "form": form,
                "calls": race.entry.calls,
                "seconds": {
                    name: round(statistics.median(times), 7) for name, times in race.seconds.items() if times
                },
                "turns": len(race.seconds[form]),
                **({"faults": race.faults} if race.faults else {}),
            }
            for race, form in self._decided
        }
        return {
            "format": FORMAT,
            "backend": self.backend,
            "measured_on": self.measured_on,
            "problems": problems,
            "undecided": self.count - len(problems),
        }

    def text(self) -> str:
        decided, lines, before, after = self._decided, [], 0.0, 0.0
        for race, form in decided:
            if yardstick := race.seconds.get(BY_RULE):
                share, whole = (
                    ratio(race.seconds[form], yardstick)[0],
                    statistics.median(yardstick) * race.entry.calls,
                )
                before, after = before + whole, after + whole * share
                if form != BY_RULE:
                    lines.append(f"  {share:.2f}  {race.entry.calls:>3} x {race.entry.key}: {form}")
        changed = sum(form != BY_RULE for _, form in decided)
        head = [
            f"timed {len(decided)} of {counted(self.count, 'problem')} on {self.measured_on}; "
            f"{changed} get another form"
        ]
        if before:
            head.append(f"alone, those calls take {readable_time(after)} in place of {readable_time(before)}")
        faults = [
            f"warning: {form} fails for {race.entry.key}: {text}"
            for race in self.races
            for form, text in race.faults.items()
        ]
        if rest := self.count - len(decided):
            faults.append(
                f"warning: {rest} had too few runs, and are left to the rules. Allow more, as with --budget"
            )
        return "\n".join([*head, *lines, *faults])


def _is_rout(race: Race) -> bool:
    """Whether every other form was slower than the rule's in every run."""
    yardstick = race.seconds.get(BY_RULE)
    others = [min(times) for form, times in race.seconds.items() if form != BY_RULE and times]
    return bool(yardstick) and all(least > max(yardstick or ()) for least in others)
