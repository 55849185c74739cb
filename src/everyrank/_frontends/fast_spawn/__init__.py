"""Forks, from a warm host, the processes that unchanged code starts with multiprocessing's `spawn`.

Their launcher stays in charge of them and of the verdict. We stand in for the start of an interpreter, and watch.
"""
