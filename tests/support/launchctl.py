"""A stand-in for `launchctl`, with its exit statuses and races. Run as a program; state is a JSON file.

Time is counted in calls, so that the races are the same on every run:
- `linger`: calls for which a job that was booted out still shows in `print`;
- `settle`: further calls for which `bootstrap` still answers 5;
- `busy`: `bootstrap` and `bootout` calls that answer 37 before one is taken.
"""

import json
import os
import plistlib
import sys
from pathlib import Path

FRESH = {"gui": True, "linger": 2, "settle": 1, "busy": 0, "disabled": [], "jobs": {}, "spawns": 0}


def answer(state: dict, verb: str, *arguments: str) -> int:
    jobs, target = state["jobs"], arguments[0]
    for name, job in list(jobs.items()):
        if "leaving" in job:
            job["leaving"] -= 1
            if job["leaving"] < -state["settle"]:
                del jobs[name]
    if target.startswith("gui/") and not state["gui"]:
        return 125
    if verb in ("bootstrap", "bootout") and state["busy"]:
        state["busy"] -= 1
        return 37
    job = jobs.get(target)
    visible = job is not None and job.get("leaving", 0) >= 0
    match verb:
        case "print" if visible:
            phase = "SIGTERMed" if "leaving" in job else "running"
            print(f"{target} = {{\n\tstate = {phase}\n\tpid = {job['pid']}\n\tlast exit code = 1\n}}")
            return 0
        case "kickstart" if visible:
            return 37 if "leaving" in job else 0
        case "print" | "kickstart":
            return 113
        case "enable":
            state["disabled"] = [name for name in state["disabled"] if name != target]
            return 0
        case "bootout" if visible:
            job.setdefault("leaving", state["linger"])
            return 0
        case "bootout":
            return 3
        case "bootstrap":
            path = Path(arguments[1])
            plist = plistlib.loads(path.read_bytes())
            name = f"{target}/{plist['Label']}"
            if name in jobs or name in state["disabled"] or path.stat().st_mode & 0o022:
                print("Bootstrap failed: 5: Input/output error", file=sys.stderr)
                return 5
            state["spawns"] += 1
            jobs[name] = {"plist": plist, "pid": 1000 + state["spawns"]}
            return 0
    return 64


if __name__ == "__main__":
    file = Path(os.environ["LAUNCHCTL_STATE"])
    state = json.loads(file.read_text())
    status = answer(state, *sys.argv[1:])
    file.write_text(json.dumps(state))
    sys.exit(status)
