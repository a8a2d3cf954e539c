"""The crash test: put a fault at each of a program's boundaries, let it recover, and count its effects from outside.

`sweep` plans the trials. Each runs on a `testbed`: a folder, a `proxy` that counts requests by their `routes`, and an
`injector` that hears of every point and applies the fault at the chosen one. `program` and `service` take the two
kinds of command through a trial. `evidence` gathers what happened, `baseline` sets it beside the clean runs, and
`verdicts` judges. `coverage` decides whether the trials are enough for a pass.
"""
