"""A prediction as JSON. Sizes are in bytes. A later release only adds keys, unless it raises the version."""

from __future__ import annotations

import json
from typing import Any

from everyrank._tools.fit import report
from everyrank._tools.fit.prediction import Prediction, RankClass

VERSION = 1


def render(prediction: Prediction) -> str:
    is_answered = prediction.answer in ("fits", "does not fit")
    classes = prediction.classes if is_answered else []
    hardware, cast = prediction.hardware, prediction.cast
    document = {
        "format": "everyrank-fit",
        "version": VERSION,
        "verdict": prediction.answer,
        "summary": report.headline(prediction),
        "failure": report.failure(prediction) or None,
        "room": classes[0].room if classes else None,
        "upper_bound": any(record.is_unfused for record in prediction.records.values()),
        "gpu": {"model": hardware.model, "memory": hardware.capacity, "per_node": hardware.gpus},
        "size": cast.size,
        "nodes": cast.size // cast.local_size,
        "ran": cast.running,
        "classes": list(map(_class, classes)),
        "guesses": [{"line": guess.line, "taken_as": guess.why} for guess in report.guesses(prediction)],
        "notes": report.notes(prediction),
    }
    return json.dumps(document, indent=1) + "\n"


def _class(each: RankClass) -> dict[str, Any]:
    memory, record = each.memory, each.record
    return {
        "ranks": each.ranks,
        "ran": each.ran,
        "steps": record.steps,
        "allocated": memory.allocated,
        "reserved": memory.reserved,
        "allowance": record.allowance,
        "room": each.room,
        "peak": {**memory.moment._asdict(), "by_kind": memory.by_kind, "by_module": memory.by_module},
        "collectives": [
            {
                "step": key.step,
                "group": key.members,
                "op": key.op,
                "calls": calls,
                "bytes": record.nbytes[key],
            }
            for key, calls in record.calls.items()
        ],
    }
