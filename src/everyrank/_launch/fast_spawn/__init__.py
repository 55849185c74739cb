"""Follows ranks that another launcher starts, and forks them from a warm server where that changes nothing.

The launcher keeps its processes and the verdict. `monitor` checks their calls, for ``--ranks-fast-spawn``
and for ``everyrank exec``. A process reaches the monitor in one of three ways:

- multiprocessing would have spawned it, and `interceptor` forks it instead;
- it is a new interpreter that runs a launcher or a rank, and `proxy` has a fork do its work;
- it is any other descendant that makes a process group, and `follower` attaches it.
"""
