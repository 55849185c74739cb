"""Scripts that import, set variables, change the path, read files, fail and exit, and libraries that care."""

import os
import random
import subprocess
import sys
from pathlib import Path

HEAD = "import os, sys\nPID = os.getpid()\nVALUE = None\n"
LIBRARIES = {
    "slow": "import time\nend = time.thread_time() + 0.25\nwhile time.thread_time() < end: pass",
    "reads": "VALUE = os.environ.get('COLOUR')",
    "copies": "VALUE = {k: v for k, v in dict(os.environ).items() if k.startswith('COPIES_')}",
    "sets": "os.environ.setdefault('SHADE', 'dark')",
    "chained": "import sets, reads\nVALUE = os.environ['SHADE'], reads.VALUE",
    "configured": "file = os.environ['CONFIG']\nVALUE = os.path.exists(file) and open(file).read()",
    "nearby": "VALUE = os.path.exists('notes.txt')",
    "hopeful": "try:\n    import extra\n    VALUE = extra.VALUE\nexcept ImportError:\n    pass",
    "parses": "VALUE = sys.argv[1:]",
    "patches": "import json\njson.PATCHED = True\njson.loads = lambda text: 'patched'",
    "prints": "print('hello from a library')",
    "warns": "import warnings\nwarnings.warn('old', FutureWarning)",
    "filters": "import warnings\nwarnings.filterwarnings('ignore', 'quiet')",
    "tidies": "import atexit\natexit.register(print, 'tidied')",
    "extends": "sys.path.append(os.path.join(os.path.dirname(__file__), 'bundled'))",
    "bundled/inner": "",
    "draws": "import random\nrandom.random()",
    "logs": "import logging\nlogging.basicConfig(format='configured %(message)s')",
    "writes": "open('made.txt', 'a').write('once')",
    "borrows": "import platform\ndef ask(): return platform.system()\nVALUE = ask()",
    "flagged": "FLAG = False",
    "obeys": "from flagged import FLAG as VALUE",
    "curious": "VALUE = 'sets' in sys.modules, sys.modules.get('helper') is None",
    "core": "VALUE = {}, [], set()\nKINDS, ORDER, SEEN = VALUE\nclass Base:\n    children = {}",
    "plugin": "import core\nclass Kind:\n    __repr__ = lambda _: 'a kind'\n"
    "core.KINDS['kind'] = core.Base.children['kind'] = Kind\ncore.ORDER.append(Kind()); core.SEEN.add(Kind)",
    "chatty": "import logging\nLOG, OUT = logging.getLogger('chatty'), sys.stdout\nLOG.setLevel('INFO')\n"
    "LOG.addHandler(logging.StreamHandler())",
    "deepens": "sys.setrecursionlimit(5000)",
    "holds": "FILE = os.open(os.environ['SITE'] + '/flagged.py', 0)\ndef read(): return os.read(FILE, 6)",
    "parted/__init__": "def __getattr__(name):\n    if name != 'thing': raise AttributeError(name)\n"
    "    global thing\n    from parted.lazy import thing\n    return thing",
    "parted/lazy": "def thing(): pass",
    "parted/part": "from parted import thing",
}
NAMES = [name.replace("/", ".").removesuffix(".__init__") for name in LIBRARIES if name != "bundled/inner"]
DEEDS = [
    "os.environ['COLOUR'] = 'red'",
    "os.environ.update(COPIES_X='1')",
    "if True:\n    os.environ['SHADE'] = 'light'",
    "os.environ['UNREAD'] = '1'",
    "import helper",
    "open(os.environ['CONFIG'], 'w').write('fast')",
    "open('notes.txt', 'a').write('a line')",
    "os.mkdir(f'folder{len(os.listdir())}')",
    "os.chdir('vendor')",
    "sys.path.insert(0, os.path.abspath('vendor'))",
    "sys.path[:] = [folder for folder in sys.path if folder != os.environ['SITE']]",
    "sys.modules['reads'] = None",
    "sys.modules.pop('parted', None)",
    "sys.argv.append('--more')",
    "import warnings; warnings.simplefilter('error')",
    "import platform; platform.system = lambda: 'Plan 9'",
    "from unittest import mock; mock.patch('platform.system', return_value='Mock').start()",
    'show(\'setattr(__import__("flagged"), "FLAG", True)\')',
    "class Hook:\n    def find_spec(self, name, *_):\n"
    "        if name in ('reads', 'sets'): raise ImportError(name)\n"
    "sys.meta_path.insert(0, Hook())",
]
LOOKS = [
    f"[name for name in {[*NAMES, 'torch', 'numpy', 'xml.dom']} if name in sys.modules]",
    "os.environ.get('SHADE')",
    "(__import__('json').loads('1'), hasattr(__import__('json'), 'PATCHED'))",
    "__import__('parted').part.__name__",
    "sys.modules[__import__('parted').thing.__module__].__name__",
    "__import__('inner').__name__",
    "sys.getrecursionlimit()",
    "__import__('core').Base.children",
    "__import__('logging').getLogger('chatty').level",
    "__import__('holds').read()",
    "__import__('xml').dom.__name__",
    "__import__('warnings').warn('quiet')",
    "__import__('logging').warning('logged')",
]
ENDINGS = [
    *("", "", "sys.exit(3)", "sys.exit('why')", "1 / 0", "import missing", "raise KeyboardInterrupt"),
    *("sys.stdout.flush(); os._exit(4)", "sys.stdout.flush(); os.kill(os.getpid(), 15)"),
    "import atexit; atexit.register(lambda: print(hasattr(sys, 'last_value'))); {}['key']",
]
WITH_TORCH = [
    "import torch\nprint(torch.get_num_threads())\ntorch.distributed.checkpoint.save",
    "print('first')\nos.environ['TORCH_DISTRIBUTED_DEBUG'] = 'DETAIL'\nimport torch.distributed as dist\n"
    "print(dist.get_debug_level())",
    "import torch\nopen('notes.txt', 'a').write('a line')\nos.environ['TORCHINDUCTOR_MAX_AUTOTUNE'] = '1'\n"
    "import torch._inductor.config as config\nprint(config.max_autotune)",
    "os.environ['OMP_NUM_THREADS'] = '1'\nimport torch, logging\n"
    "handlers = logging.getLogger('torch').handlers\n"
    "print(torch.get_num_threads(), [handler.stream is sys.stderr for handler in handlers])",
    "sys.path.insert(0, 'vendor')\nimport sympy",
    "import torch\ndef safe(): return 'DTensor' in str(torch.serialization.get_safe_globals())\n"
    "print(safe(), 'FAKE' in torch.distributed.Backend._plugins)\n"
    "import torch.distributed.tensor\nprint(safe())",
]
# Each changes what the library's import gives.
PAIRS = [
    ("import platform; platform.system = lambda: 'Plan 9'", "borrows"),
    ("from unittest import mock; mock.patch('platform.system', return_value='Mock').start()", "borrows"),
    ("import flagged; flagged.FLAG = True", "obeys"),
    ("import helper", "curious"),
    (DEEDS[-1], "chained"),
    ("pass", "core"),
    (
        "import logging.config; logging.config.dictConfig({'version': 1})\n"
        "import chatty; chatty.LOG.info('on')",
        "chatty",
    ),
    ("import plugin", "core"),
    (
        "import logging; logging.getLogger('chatty').setLevel('ERROR')\n"
        "sys.stdout = sys.stderr = open('log.txt', 'w')\n"
        "import chatty; chatty.LOG.info('logged'); print('printed', file=chatty.OUT)",
        "chatty",
    ),
    (
        "import builtins\nplain = builtins.__import__\n"
        "builtins.__import__ = lambda name, *more: plain('missing' if name == 'platform' else name, *more)",
        "borrows",
    ),
]
_BEGINNING = """import os, sys
def show(text):
    try:
        print(text, eval(text))
    except Exception as error:
        print(text, repr(error))
def use(name):
    __import__(name)
    with open(os.environ['MARKS'], 'a') as marks:
        marks.write('w' if sys.modules[name].PID != os.getpid() else 'c')
    return sys.modules[name].VALUE
"""


def scripts(seed, count):
    """The first few import everything, from which a server learns."""
    draw = random.Random(seed)
    bodies = ["\n".join(f"import {name}" for name in NAMES)] * 2
    bodies += [f"{deed}\nshow({f'use({name!r})'!r})" for deed, name in PAIRS]
    for _ in range(count):
        lines = [f"show({f'use({name!r})'!r})" for name in draw.sample(NAMES[1:], 5)]
        lines += [f"show({look!r})" for look in draw.sample(LOOKS, 4)] + draw.sample(DEEDS, draw.randrange(4))
        draw.shuffle(lines)
        bodies.append("\n".join([*lines, draw.choice(ENDINGS)]))
    return [f"{_BEGINNING}{body}\n" for body in (*bodies, *WITH_TORCH)]


def install(home):
    for name, source in LIBRARIES.items():
        (file := home / "site-packages" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(HEAD + source)


def run(source, home, folder):
    """All that can be seen of the script from outside, and how many libraries it found preloaded."""
    (folder / "vendor").mkdir(parents=True)
    files = {"script.py": source, "helper.py": "import os\nos.environ['COLOUR'] = 'blue'"}
    files |= {f"vendor/{name}.py": f"{HEAD}VALUE = 'vendored'" for name in ("reads", "extra")}
    for name, text in {**files, "vendor/sympy.py": "raise SystemExit(5)"}.items():
        (folder / name).write_text(text)
    (config := home / "config").unlink(missing_ok=True)
    (marks := home / "marks").write_text("")
    site = str(home / "site-packages")
    variables = {"RANK": "0", "PYTHONPATH": site, "SITE": site, "CONFIG": str(config), "MARKS": str(marks)}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    made = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.txt")}
    seen = [
        done.returncode,
        done.stdout,
        done.stderr.replace(str(folder), "."),
        made,
        len(list(folder.glob("f*"))),
    ]
    return seen, Path(marks).read_text().count("w")
