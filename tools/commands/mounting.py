"""The commands `mount`, `unmount`, `status` and `reload`."""

import json
import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from tfrecordfs.index.base.errors import Error, FuseUnavailable
from tfrecordfs.index.base.mounts import OUR_TYPE, Mounted, mounts
from tfrecordfs.index.base.paths import within
from tfrecordfs.index.base.text import amount, count, duration, quote, some_names
from tfrecordfs.tools.cli import finish
from tfrecordfs.tools.options.option import as_flags
from tfrecordfs.tools.options.settings import Settings
from tfrecordfs.tools.output.events import dropped, events, lost, unscanned
from tfrecordfs.tools.output.notes import about_evaluation
from tfrecordfs.tools.output.terminal import Terminal, tell
from tfrecordfs.vfs.daemon import control, mountpoint
from tfrecordfs.vfs.fuse import requirements
from tfrecordfs.vfs.preload import library

log = logging.getLogger(__name__)

_TO_PRELOAD = "For faster reads, checked in every epoch, set this for the job"
_STATES = {"intact": "whole", "salvaged": "damaged", "left_out": "left out"}  # as the report says
_PATIENCE = 5.0  # seconds, for each of several daemons


def mount(args: Namespace, settings: Settings) -> None:
    try:
        _mount(args, settings)
    except FuseUnavailable as lack:
        lack.advice += f" {requirements.WITHOUT_FUSE}"
        raise


def _mount(args: Namespace, settings: Settings) -> None:
    from tfrecordfs.tools.steps.serving import prepared
    from tfrecordfs.vfs.daemon import background, daemon, logs

    with prepared(args.source, args.mountpoint, settings, sys.stdout) as (view, options):
        with suppress(FileNotFoundError):
            if within(os.getcwd(), options.point):
                log.warning(
                    "Your shell is in the mount point, and still sees the old folder. "
                    'Run `cd "$PWD"` to see the view.'
                )

        def announce(ending: str) -> None:
            if not settings.quiet:
                out = Terminal(sys.stdout)
                if reader := library.path():
                    out.offer(_TO_PRELOAD, _preloading(reader), "dim")
                out.say(f"Mounted at {quote(options.point)}. {ending}")

        if not args.foreground:
            announce(f"Log: {quote(background.detach(view, options)[1])}")
            finish(0)
        path = None
        if settings.log:
            path, fd = logs.open_file(settings.log, view.tree.source, options.point)
            os.dup2(fd, 2)
        logs.use_stderr()

        def ready() -> None:
            daemon.notify_systemd()
            announce("Ctrl-C unmounts.")

        daemon.Daemon(view, options._replace(log=path), ready).run()


def unmount(args: Namespace, settings: Settings) -> None:
    mountpoint.unmount(mountpoint.require(args.mountpoint), args.lazy)


def reload(args: Namespace, settings: Settings) -> None:
    reply = control.ask(_find(args.mountpoint), "reload", timeout=None)
    totals = reply["totals"]
    if not settings.quiet:
        kept = f"{count(totals['records'], 'record')} in {count(totals['shards'], 'shard')}"
        scanned = count(totals["scanned_files"], "file")
        kept += f", {lost(totals)} lost"
        out = Terminal(sys.stdout)
        out.say(f"Reloaded, scanning {scanned}: {kept}, {amount(totals['lost_bytes'])} skipped.")
        if gone := reply["gone"]:
            out.say(f"Gone since the last run, which is no loss: {some_names(gone)}")
    elif totals["lost_records"] or not totals["lost_records_exact"]:
        tell(f"Reloaded, with {lost(totals)} lost.")


def status(args: Namespace, settings: Settings) -> None:
    if args.mountpoint is None:
        _list_mounts(args.json)
        return
    state = control.ask(_find(args.mountpoint), "status")
    if args.json:
        print(json.dumps(state))
        return
    out = Terminal(sys.stdout)
    shards = ", ".join(
        f"{n:,} {_STATES.get(name, name)}" for name, n in state["shards"].items() if n
    )
    options = state["options"]
    options["replica"] = options.pop("replicas")
    how = f"{state['binding']} on libfuse {state['libfuse']}" if state["binding"] else "no FUSE"
    served = amount(state["bytes_served"])
    if in_process := state["bytes_in_process"]:
        served += f", {amount(in_process)} of it in the readers' own processes"
    for label, value in {
        "source": quote(state["source"]),
        "mount point": _where(state),
        "options": " ".join(as_flags(options)),
        "daemon": f"pid {state['pid']}, {how}",
        "index": quote(state["index"]),
        "log": quote(state["log"]) if state["log"] else "the daemon's stderr",
        "metrics": state["metrics"],
        "fingerprint": state["fingerprint"],
        "shards": f"{shards or 'none'}; {count(state['records'], 'record')}",
        "not scanned": unscanned(state),
        "refused": state.get("refusal"),
        "served": f"{served}; {count(state['open_files'], 'file')} open",
        "healed reads": f"{state['healed_reads']:,}",
        "failed reads": f"{state['failed_reads']:,}",
        "restored": (restored := state.get("restored_records")) and count(restored, "record"),
        "stand-ins": f"{state['substituted_records']:,}",
        "not exact": some_names(failed) if (failed := state["exact_failures"]) else "",
        "dropped": dropped(state),
        "outages": state["outages"],
        "waiting": (since := state["waiting_since"]) and _waiting(since),
    }.items():
        if value:
            out.say(f"{label:<14}{value}", hang=14)
    for each in out.some(state["substitutions"], None if settings.verbose else 20, 2, "stand-in"):
        donor = f"record {each['donor_record']}"
        out.say(f"{quote(each['shard'])} record {each['record']}, replaced by {donor}", 2)
    hit = [*state["dropped_by_shard"], *(each["shard"] for each in state["substitutions"])]
    for line in about_evaluation(state["source"], hit, "was damaged under this mount"):
        out.say(line)
    if state["preload"] and not state["private"]:
        out.offer(_TO_PRELOAD, _preloading(state["preload"]), "dim")
    if state["healed_reads"]:
        out.say(
            "Healed reads mean that this machine, its mount or the source is suspect: see the log."
        )


def _find(path: str) -> Mounted:
    """The mount at a path, or else that of the one job which runs in place there."""
    if not mountpoint.ours_at(path):
        real = os.path.realpath(path)
        found = [mount for mount, state in _private_mounts() if state["mountpoint"] == real]
        if found[1:]:
            advice = "`tfrecordfs status --json` has the status of each."
            raise Error(path, f"{len(found)} commands are running in place here", advice)
        if found:
            return found[0]
    return mountpoint.require(path)


def _private_mounts() -> Iterator[tuple[Mounted, control.Reply]]:
    for mount in control.unseen_mounts():
        with suppress(Error):  # it is another user's
            if (state := control.ask(mount, "status", _PATIENCE))["private"]:
                yield mount, state


def _list_mounts(as_json: bool) -> None:
    """Root may control every mount, and so sees all those in the table."""
    states, silent = [state for _, state in _private_mounts()], []
    for mount in mounts():
        if mount.type == OUR_TYPE and os.geteuid() in (0, mount.owner):
            try:
                states.append(control.ask(mount, "status", _PATIENCE))
            except Error:
                silent.append(mount.point)
    states = list({state["pid"]: state for state in states}.values())  # one may be bound twice
    if as_json:
        print(json.dumps({"format": 1, "mounts": states, "not_answering": silent}))
        return
    out = Terminal(sys.stdout)
    for state in states:
        facts = [count(state["records"], "record"), *events(state), f"pid {state['pid']}"]
        facts += ["waiting for the source"] * bool(state["waiting_since"])
        out.say(_where(state))
        out.say(f"from {quote(state['source'])}: {', '.join(facts)}", 2)
    for point in silent:
        out.say(quote(point))
        out.offer("  Its daemon does not answer. To clear it", f"tfrecordfs unmount {quote(point)}")
    if not states and not silent:
        out.say("You have no mounts. `tfrecordfs mount SOURCE MOUNTPOINT` makes one.")


def _preloading(reader: str) -> str:
    return f"export LD_PRELOAD={quote(library.preloading(reader))}"


def _where(state: control.Reply) -> str:
    return quote(state["mountpoint"]) + " (for one command only)" * bool(state["private"])


def _waiting(since: float) -> str:
    clock = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(since))
    return f"for the source, which is out, since {clock} ({duration(max(0, time.time() - since))})"
