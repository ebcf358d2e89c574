"""An agent that uses no SDK. It knows what docs/protocol.md says, and nothing else."""

import json
import os
import sys

VERSION = int(sys.argv[1]) if sys.argv[1:] else 1
runs = {}


def write(**message):
    with open(0, "w", closefd=False) as worker:
        print(json.dumps({"jsonrpc": "2.0", **message}), file=worker)


def initialize(params):
    return {"protocol": VERSION, "state": {"total": 0}, "handlers": [{"name": "Add", "kind": "rpc"}]}


def handle(params):
    runs[params["run"]] = params
    calls = [{"op": "step", "id": 1, "name": "double"}]
    write(method="report", params={"run": params["run"], "turn": 0, "calls": calls})


def step(params):
    print("doubling in", os.getpid(), flush=True)
    return {"value": 2 * runs[params["run"]]["payload"]["n"]}


def resume(params):
    total = runs.pop(params["run"])["state"]["total"] + params["value"]
    calls = [{"op": "set_state", "state": {"total": total}}]
    report = {"run": params["run"], "turn": params["turn"], "calls": calls, "returned": {"value": total}}
    write(method="report", params=report)


def end(params):
    runs.pop(params["run"], None)


METHODS = {each.__name__: each for each in (initialize, handle, step, resume, end)}

for line in sys.stdin:
    message = json.loads(line)
    result = METHODS.get(message["method"], lambda params: None)(message["params"])
    if "id" in message:
        write(id=message["id"], result=result)
