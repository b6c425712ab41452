"""The account of one selection."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from tegula.dispatch.costs import Cost
from tegula.dispatch.platforms import Platform, Roofline
from tegula.dispatch.policies import Policy
from tegula.dispatch.precision import Precision
from tegula.errors import SettingError

SCHEMA_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Candidate:
    name: str
    solution: str
    band: str
    rejection_code: str | None
    """None if it can run the call."""
    diagnostic: str
    """Why it was refused, why it lost, or why it won."""
    specialized: bool
    precision: Precision
    cost: Cost | None = None
    predicted_seconds: float | None = None
    score: dict[str, float | None] | None = None
    """The ranking keys in order. Higher wins, and None is unknown and ranks last."""


@dataclass(frozen=True, kw_only=True)
class Receipt:
    op: str
    call: str
    regime: str | None
    selected: str | None
    config: dict[str, Any] | None = None
    route: str | None
    """The solution, kernel and regime, as `tile/tile_int16/decode`."""
    specialized: bool
    """Whether the selected kernel is tuned for the regime."""
    reason: str
    candidates: tuple[Candidate, ...]
    """Best first, then those that were refused."""
    policy: Policy
    platform: Platform

    @property
    def executable(self) -> bool:
        return self.selected is not None

    def to_json(self) -> str:
        fields = dataclasses.asdict(self) | {"policy": self.policy.to_plain()}
        if self.platform.array_bytes is None:
            del fields["platform"]["array_bytes"]
        return json.dumps(
            {"schema_version": SCHEMA_VERSION, "executable": self.executable, **fields}, indent=2
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Receipt:
        fields = read_versioned(text, "receipt", SCHEMA_VERSION)
        try:
            del fields["executable"]
            roofline = fields["platform"]["roofline"]
            parts: dict[str, Any] = {
                "platform": Platform(**fields["platform"] | {"roofline": roofline and Roofline(**roofline)}),
                "policy": Policy.from_plain(fields["policy"]),
                "candidates": tuple(map(_candidate, fields["candidates"])),
            }
            return cls(**fields | parts)
        except (KeyError, TypeError, AttributeError) as error:
            raise SettingError(f"this is not a whole receipt: {error}") from error

    def __str__(self) -> str:
        if self.selected is None:
            verdict = f"cannot run: {self.reason}"
        else:
            fit = "specialized" if self.specialized else "not specialized"
            verdict = f"runs {self.selected} ({fit} for {self.regime}): {self.reason}"
        lines = [f"{self.call} on {self.platform}", verdict]
        for each in self.candidates:
            if each.rejection_code:
                lines.append(f"  - {each.name}: refused [{each.rejection_code}]: {each.diagnostic}")
            else:
                time = (
                    "unknown cost"
                    if each.predicted_seconds is None
                    else f"{each.predicted_seconds * 1e6:,.1f} µs"
                )
                mark = "*" if each.name == self.selected else "-"
                lines.append(f"  {mark} {each.name}: {time}; {each.precision}; {each.diagnostic}")
        return "\n".join(lines)


def _candidate(fields: dict[str, Any]) -> Candidate:
    cost = fields["cost"] and Cost(**fields["cost"])
    fields.update(precision=Precision(**fields["precision"]), cost=cost)
    return Candidate(**fields)


def read_versioned(text: str | bytes, what: str, version: int) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"the {what} is not valid JSON: {error}") from error
    found = fields.pop("schema_version", None) if isinstance(fields, dict) else None
    if found != version:
        raise SettingError(f"the {what} must have the schema_version {version}, but has {found}")
    return dict(fields)
