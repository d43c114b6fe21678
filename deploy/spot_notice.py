"""Drains this Ray node when AWS says that it will take the spot instance back, so that training writes a checkpoint.

    python spot_notice.py METADATA_URL [OPTIONS of `ray drain-node`]

Ray does not ask for that notice, and neither does arcray. cluster.yaml starts this on each worker node.
"""

import argparse
import json
import sys
from datetime import datetime
from http.client import HTTPException
from subprocess import CalledProcessError, run
from time import sleep, time
from urllib.request import ProxyHandler, Request, build_opener

_POLL_SECONDS = 2
_ANSWER_SECONDS = 2


def _ask(request: Request) -> str:
    with build_opener(ProxyHandler({})).open(request, timeout=_ANSWER_SECONDS) as answer:
        return str(answer.read().decode())


def _seconds_left(service: str) -> int:
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = {"X-aws-ec2-metadata-token": _ask(Request(f"{service}/latest/api/token", headers=lifetime, method="PUT"))}
    notice = json.loads(_ask(Request(f"{service}/latest/meta-data/spot/instance-action", headers=token)))
    return max(0, int(datetime.fromisoformat(notice["time"]).timestamp() - time()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("service", metavar="METADATA_URL")
    arguments, options = parser.parse_known_args()
    drain = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", "--reason=DRAIN_NODE_REASON_PREEMPTION"]
    drain += ["--reason-message=AWS is taking this spot instance back", *options]
    while True:
        try:
            run([*drain, f"--deadline-remaining-seconds={_seconds_left(arguments.service)}"], check=True)
            return
        except (OSError, HTTPException, CalledProcessError) as error:
            if getattr(error, "code", None) != 404:  # the answer for as long as there is no notice
                print(error, file=sys.stderr)
        sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
