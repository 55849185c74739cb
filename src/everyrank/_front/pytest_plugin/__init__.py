"""The pytest plugin."""

import sys

# pytest compiles a plugin anew to rewrite its asserts, which for ours takes 0.4 s on a fresh machine.
for _finder in sys.meta_path:
    getattr(_finder, "_must_rewrite", set()).discard("everyrank")
