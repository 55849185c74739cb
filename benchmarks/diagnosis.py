"""Each kind of mistake under plain gloo, TORCH_DISTRIBUTED_DEBUG=DETAIL and everyrank, as a Markdown table.

Times run from the start of the ranks, which all three fork from a warm process, to the first sign of trouble.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # DDP and DTensor would import it in each rank, which would look like a hang.
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor

import everyrank

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.mistakes import MISTAKES

LIMIT = float(os.environ.get("LIMIT", "1.5"))
"""Seconds after which a run counts as hung. gloo itself would wait for 30 minutes."""


def bare_rank(mistake, wrong, rank, folder, debug):
    """As a script under torchrun: make the group, run, destroy the group and exit."""
    with open(f"{folder}/{rank}.log", "w") as log:
        os.dup2(log.fileno(), 2)
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = debug
    dist.set_debug_level_from_env()
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=mistake.size)
        mistake.program(everyrank.World(rank, mistake.size, torch.device("cpu"), "gloo"), wrong)
        dist.destroy_process_group()
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def bare(mistake, wrong, debug):
    """How the run ended, its seconds, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process
        ranks = [
            process(target=bare_rank, args=(mistake, wrong, r, folder, debug)) for r in range(mistake.size)
        ]
        began = time.monotonic()
        for rank in ranks:
            rank.start()
        while True:
            codes = [rank.exitcode for rank in ranks]
            seconds = time.monotonic() - began
            if any(codes) or None not in codes or seconds > LIMIT:
                break
            wait([rank.sentinel for rank, code in zip(ranks, codes, strict=True) if code is None], 0.1)
        if any(codes):
            wait([ranks[0].sentinel], 0.1)  # Its traceback may be the one that names the line.
        for rank in ranks:
            rank.kill()
            rank.join()
        output = "".join(path.read_text() for path in Path(folder).glob("*.log"))
    if any(codes):
        lost = re.search("(closed|reset) by peer", output) and not re.search("mismatch|real cause", output)
        crashed = any(code and code < 0 for code in codes)
        return "crashes" if crashed else "loses a connection" if lost else "raises", seconds, output
    return "hangs" if None in codes else "passes", seconds, output


def names_line(mistake, output):
    cited = set(map(int, re.findall(r'mistakes\.py(?::|", line )(\d+)', output)))
    return not cited.isdisjoint(mistake.guilty_lines)


def cell(mistake, ending, seconds, output):
    if ending in ("passes", "hangs"):
        return ending
    return f"{ending}, {seconds:.1f} s, {'line' if names_line(mistake, output) else 'no line'}"


def baseline(mistake, debug):
    result = bare(mistake, True, debug)
    # Without this, a slow start would count as a hang, and a tool that always fails as one that catches.
    if result[0] != "passes" and (twin := bare(mistake, False, debug)[0]) != "passes":
        return f"{twin} on the correct twin too"
    return cell(mistake, *result)


def ours(mistake):
    began = time.monotonic()
    try:
        everyrank.run(mistake.program, mistake.size, args=(True,), check="strict", timeout=10)
    except everyrank.WorldTimeoutError:
        return "hangs"
    except everyrank.WorldError as error:
        ending = f"`{error.findings[0].code}`" if error.findings else "names the rank"
        return cell(mistake, ending, time.monotonic() - began, str(error))
    return "passes"


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    warnings.simplefilter("ignore")
    chosen = [mistake for name, mistake in MISTAKES.items() if name in sys.argv[1:] or not sys.argv[1:]]
    baselines = [[baseline(mistake, debug) for debug in ("OFF", "DETAIL")] for mistake in chosen]
    everyrank.run(MISTAKES["only_on_rank_0"].program, 2, args=(False,))  # Starts the host.
    print("| Mistake | Plain gloo | `DETAIL` | everyrank, `strict` |\n|---|---|---|---|")
    for mistake, cells in zip(chosen, baselines, strict=True):
        print(f"| {mistake.title} | {' | '.join(cells)} | {ours(mistake)} |", flush=True)
