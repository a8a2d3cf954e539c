"""The crash test: kill a program at each of its boundaries, run it again, and count its effects from outside.

`sweep` plans the trials. Each has a `stage`: a folder, a provider, and a `crasher` that hears of every point and
kills at the chosen one. `evidence` gathers what happened, `baseline` sets it beside the clean runs,
and `verdicts` judges.
"""
