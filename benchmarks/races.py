"""For each race: how often a plain run passes, and the first schedule that finds it."""

import sys
import tempfile
from pathlib import Path

import everyrank

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.races import RACES

SCHEDULES = range(1, 21)


def passes(race, fixed=False, **keywords):
    with tempfile.TemporaryDirectory() as folder:
        try:
            everyrank.run(race, 3, args=(Path(folder), fixed), **keywords)
        except everyrank.RankFailedError:
            return False
    return True


if __name__ == "__main__":
    print("| Race, on 3 ranks | Engine | Plain runs that pass | Found by schedule | Corrected twin passes |")
    print("| --- | --- | --- | --- | --- |")
    for race in RACES:
        for engine in ("fork", "thread"):
            plain = sum(passes(race, engine=engine) for _ in range(10))
            found = next((k for k in SCHEDULES if not passes(race, engine=engine, schedule=k)), "none")
            twin = sum(passes(race, fixed=True, engine=engine, schedule=k) for k in SCHEDULES)
            name = race.__name__.replace("_", " ").capitalize()
            print(f"| {name} | {engine} | {plain} of 10 | {found} | {twin} of {len(SCHEDULES)} |", flush=True)
