"""What a failure's text says about its cause."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field

_HEADLINE = 300
_SEARCHED = 100_000
"""How much of a failure's text is read."""

_PHASE = re.compile(r'failed on (?:setup|teardown) with "(.*?)"?$', re.DOTALL)
_RAISED = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception|Exit|Interrupt)\w*(?::|$)")
_TRACEBACK = "Traceback (most recent call last):"
# The reports of ranked tests: one such line for each distinct failure, or a finding with its code.
_ON_RANKS = re.compile(
    r"^Ranks? [\d, -]+ of \d+ (?:failed[a-z -]*: )?(.*?)(?:  \(on ranks? [\d, -]+\))?$", re.M
)
_WITHOUT_EXCEPTION = re.compile(r"^Ranks? [\d, -]+ of \d+ (?!failed)|  \[[a-z-]+\]$")
_PLACE = re.compile(r'\b(\w+\.py)(?:", line |:)\d+,? in (\S+)')
_ESCAPES = re.compile(r"(?:\x1b|#x1B)\[[0-9;]*m")
_CODES_OWN = re.compile(
    r"\b(?:Assertion|Attribute|Import|Index|Key|ModuleNotFound|Name|Syntax|Type|Value)Error\b"
    r"|\bFailed: |^assert\b"
)
_QUOTED = re.compile(r"""(?<!\w)b?(?:'[^']*'|"[^"]*")""")

_MACHINE = {
    "port": re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE),
    "out of memory": re.compile(
        r"\b(?:OutOf)?MemoryError\b|\b(?:CUDA|HIP|XPU|MPS|CUDA error:|MPS backend) out of memory"
        r"|Cannot allocate memory|can't allocate memory|std::bad_alloc"
    ),
    # Only the test that lost the node is excused. Those after it never ran, and so must block.
    "lost node": re.compile(r"\b(?:was|were) lost with node \d+ \("),
    "full disk": re.compile(r"No space left on device|Disk quota exceeded"),
}

_IN_PATH = r"""[^\s'"),:]"""
_TEMPORARY = r"(?:/private)?/(?:tmp|var/tmp|var/folders|dev/shm)/|[A-Za-z]:\\\S*?\\Temp\\|/\S*?/pytest-of-"
_HOST = r"(?:\d{1,3}(?:\.\d{1,3}){3}|localhost|[a-z][\w-]*(?:\.[\w-]+)+(?<!\.py)(?<!\.cc)(?<!\.cpp))"
_VARYING = [
    (re.compile(pattern, re.IGNORECASE), standin)
    for pattern, standin in (
        (rf"(?<![\w.])(?:{_TEMPORARY}){_IN_PATH}*", "<temporary path>"),
        (r"\b0x[0-9a-f]{6,}\b", "<address>"),
        (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{32}\b", "<id>"),
        (rf"\[[0-9a-f.]*:[0-9a-f:.]*:[0-9a-f:.]*\]:\d+|\[?\b{_HOST}\]?:\d{{4,5}}\b", "<host>:<port>"),
        (rf"""\((['"]?)(?:{_HOST}|::1?)\1, \d+\)""", "<host>:<port>"),
        (r"(?<=://)[\w.-]+:\d+", "<host>:<port>"),
        (r"\b\d{1,3}(?:\.\d{1,3}){3}\b", "<host>"),
        (r"\b(port|pid|process)\b[ =:]{1,2}\d+", r"\1 <number>"),
        (r"\branks? \d+(?:(?:-|, )\d+)*", "rank <number>"),
        (r"\bgw\d+\b", "<worker>"),
        (r"\b\d+(?:\.\d+)? ?(ms|s|seconds|bytes|[KMG]iB)\b", r"<number> \1"),
    )
]


@dataclass(frozen=True)
class Cause:
    headline: str
    """One line, as it was written."""
    key: str
    """The headline without what changes from run to run. Failures with one key are one group."""
    infrastructure: str = ""
    """The kind of trouble, where the machine is at fault and not the code."""
    text: str = field(default="", repr=False, compare=False)

    @property
    def signature(self) -> str:
        """Blind to numbers too: a flaky test misses its tolerance by another amount each time."""
        shape = re.sub(r"[-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?", "0", self.key)
        return hashlib.sha256(shape.encode(errors="replace")).hexdigest()[:16]


def is_report(text: str) -> bool:
    """Whether this is everyrank's own report, which leads with its cause where pytest's ends with it."""
    first = text.lstrip().partition("\n")[0]
    return bool(_ON_RANKS.match(first) or _WITHOUT_EXCEPTION.search(first))


def cause_of(message: str, text: str, exception: str = "") -> Cause:
    """`exception` is the name of its class, which writers other than pytest keep apart from the message."""
    ours = is_report(text)
    searched = _ESCAPES.sub("", text[:_SEARCHED] if ours else text[-_SEARCHED:])
    message = _ESCAPES.sub("", message[:_SEARCHED])
    if phase := _PHASE.match(message):
        message = phase[1]
    if message and not message.startswith(exception):
        message = f"{exception}: {message}"
    headline = _headline(message, searched)
    # Only an exception's own line counts: a test's source may well speak of memory. And one rank's lack
    # of memory must not hide another's bug.
    faults = [_machine_fault(line) for line in (headline, *(_ON_RANKS.findall(searched) if ours else ()))]
    # An assertion can quote anything, even a traceback, and a message without its exception may be one's.
    asserted = _CODES_OWN.search(exception or message.partition("\n")[0])
    machines = all(faults) and not asserted and (_RAISED.match(headline) or is_report(headline))
    key = _ON_RANKS.sub(r"\1", headline)[: 3 * _HEADLINE]
    for pattern, standin in _VARYING:
        key = pattern.sub(standin, key)
    key = key[:_HEADLINE]
    # All timeouts begin alike, and so do all deadlocks.
    if _WITHOUT_EXCEPTION.search(headline) and (place := _PLACE.search(searched)):
        # A finding's sentence changes with the number of ranks, and its code does not.
        key = f"{key.rpartition('  ')[2].replace('were ', 'was ')} ({place[1]}, in {place[2]})"
    return Cause(headline[:_HEADLINE], key, faults[0] if machines else "", text)


def _machine_fault(line: str) -> str:
    kinds = (kind for kind, sign in _MACHINE.items() if sign.search(_QUOTED.sub("", line)))
    return "" if _CODES_OWN.search(line) else next(kinds, "")


def _headline(message: str, text: str) -> str:
    lines = text.splitlines()
    raised = [line[1:].strip() for line in lines if line.startswith("E ")]
    said = [line.strip() for line in message.splitlines() if line.strip()]
    # mp.spawn and torch's harness wrap a child's traceback, whose last exception is the one that matters.
    if not said or message == "collection failure" or _TRACEBACK in raised:
        candidates = raised or [line.strip() for line in lines if line.strip()]
        inner = [line for line in candidates if _RAISED.match(line)]
        said = inner[-1:] or said or candidates[-1:] or ["(no message)"]
    # A line that ends in a colon says nothing without the next.
    return " ".join(said[: 2 if said[0].endswith(":") else 1])
